"""A child process to run kernels in, so that a crash or a hang costs only the kernel that caused it.

It guards against mistakes and is no sandbox: the child can do all that its parent can.
"""

import atexit
import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, Self, TypeVar

T = TypeVar("T")

PATIENCE = 900.0  # seconds for what is not a kernel's run: starting up, and compiling
OUT_OF_MEMORY = "the problem does not fit in the GPU memory that is free"

_MAIN = f"from {__name__} import _main; _main()"  # `-m` would run a second copy, with `_listeners` of its own
_LOOK_SECONDS = 1.0
_COMPILERS = ("nvcc", "ptxas", "ninja", "cc1plus")

_listeners: list[Connection] = []  # in a child: its parent, during a call in which that answers questions


class WorkerLostError(RuntimeError):
    """The child crashed, ran out of time, or met an error that may have left its GPU context unusable."""


class WorkerTimeoutError(WorkerLostError):
    """The child ran out of time."""


def child_environment(changes: Mapping[str, str] | None = None) -> dict[str, str]:
    """One in which a new Python imports this same Warpsmith."""
    places = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(places), **(changes or {})}


class Worker:
    """It starts when it is first needed, and again after it is lost."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self._environment = environment
        self._child: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._is_ready = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        """Returns at once, so that several can start together."""
        if self._child is None:
            ours, theirs = Pipe()
            with theirs:
                command = [sys.executable, "-P", "-c", _MAIN, str(theirs.fileno()), str(os.getpid())]
                # Its own session keeps Ctrl-C from it, and lets us end whatever it starts. It prints to our stderr.
                process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=2,
                    pass_fds=[theirs.fileno()],
                    env=child_environment(self._environment),
                    start_new_session=True,
                )
            self._child, self._is_ready = (process, ours), False

    def call(
        self,
        function: Callable[..., T],
        *args: Any,
        seconds: float = PATIENCE,
        answer: Callable[[Any], Any] | None = None,
    ) -> T:
        """`function(*args)` in the child. A ValueError there is raised here, as the user's mistake that it is.

        Time in which it runs a compiler does not count against `seconds`.
        `answer` replies to the child's `ask_parent`, and each reply gives the child its `seconds` anew.
        """
        self.start()
        if not self._is_ready:
            self._is_ready = self._receive(PATIENCE)
        outcome, value = self._exchange((function, args, answer is not None), seconds)
        while answer is not None and outcome == "question":
            outcome, value = self._exchange(answer(value), seconds)
        if outcome == "mistake":
            raise ValueError(value)
        if outcome == "error":
            self.stop()
            raise WorkerLostError(value)
        return value

    def pause(self, pauses: bool) -> None:
        """Stops the child and all that it started, or lets them go on."""
        child = self._child
        if child is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child[0].pid, signal.SIGSTOP if pauses else signal.SIGCONT)

    def stop(self) -> None:
        if self._child is not None:
            (process, connection), self._child = self._child, None
            connection.close()  # an idle child now leaves by itself, and removes its temporary files
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.3)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def _exchange(self, message: Any, seconds: float) -> Any:
        if self._child is None:
            raise WorkerLostError("was stopped")
        with contextlib.suppress(OSError):  # if it has died, receiving says how
            self._child[1].send(message)
        return self._receive(seconds)

    def _receive(self, seconds: float) -> Any:
        assert self._child is not None
        process, connection = self._child
        left, compiling = seconds, 0.0
        while not connection.poll(min(left, _LOOK_SECONDS)):
            if compiling < PATIENCE and _is_compiling(process.pid):
                compiling += _LOOK_SECONDS
            elif (left := left - _LOOK_SECONDS) <= 0:
                self.stop()
                raise WorkerTimeoutError(f"did not end within {seconds:g} s")
        try:
            return connection.recv()
        except (EOFError, OSError):
            self.stop()
            status = process.returncode
            how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise WorkerLostError(f"crashed its process ({how})") from None


def _is_compiling(child: int) -> bool:
    """Whether a compiler runs in the child's session. With `load_inline`, one may start at any time."""
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            name, _, fields = path.read_text(errors="replace").partition("(")[2].rpartition(")")
            if name in _COMPILERS and fields.split()[3] == str(child):
                return True
    return False


class InProcess:
    """In place of a Worker, for a function that cannot be sent to one. Nothing limits its time."""

    def call(self, function: Callable[..., T], *args: Any, seconds: float = PATIENCE) -> T:
        return function(*args)

    def stop(self) -> None:
        pass


def is_out_of_memory(error: Exception) -> bool:
    """PyTorch's allocator has a class for it, but a context that does not fit raises a plain CUDA error."""
    return re.search(r"CUDA\b.*out of memory|CUDA_ERROR_OUT_OF_MEMORY", str(error)) is not None


def has_listener() -> bool:
    return bool(_listeners)


def ask_parent(question: Any) -> Any:
    """The reply of the `answer` that this call was made with, or None if there is none."""
    if not _listeners:
        return None
    _listeners[0].send(("question", question))
    return _listeners[0].recv()


def _serve(connection: Connection) -> None:
    connection.send(True)
    while True:
        try:
            function, args, is_heard = connection.recv()
            _listeners[:] = [connection] if is_heard else []
            connection.send(("done", function(*args)))
        except (EOFError, ConnectionError):
            return
        except ValueError as mistake:
            connection.send(("mistake", str(mistake)))
        except Exception as error:
            if is_out_of_memory(error):
                connection.send(("mistake", OUT_OF_MEMORY))
            else:
                connection.send(("error", "".join(traceback.format_exception_only(error)).strip()))


def _leave_with(parent: int) -> None:
    """A kernel that never ends must not outlive a parent that was killed."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os.killpg(0, signal.SIGKILL)


def _main() -> None:
    threading.Thread(target=_leave_with, args=[int(sys.argv[2])], daemon=True).start()
    _serve(Connection(int(sys.argv[1])))
    atexit._run_exitfuncs()
    os._exit(0)  # taking PyTorch apart would take a second
