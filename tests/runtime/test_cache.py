"""The disk cache, under the conditions that shared machines put it in."""

import errno
import importlib
import os
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import pytest
import torch
from support import BF16, FP16, Target, plan_of

import warpsmith as ws
from warpsmith.ops.fused.api import mlp
from warpsmith.runtime import ahead, cache, registry
from warpsmith.runtime.arguments import Pointer, split
from warpsmith.runtime.binary import CompileError
from warpsmith.runtime.cuda.program import CudaProgram
from warpsmith.runtime.device import H100, KNOWN_GPUS, NOWHERE
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.plan_cache import forget_plans
from warpsmith.runtime.triton import compiler as triton_compiler
from warpsmith.runtime.triton.program import TritonProgram

META = Target("meta")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("WARPSMITH_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "code"


def never():
    raise AssertionError("this should have been a hit")


def test_a_hit_builds_nothing():
    assert cache.fetch("name", lambda: b"code") == b"code"
    assert cache.fetch("name", never) == b"code"


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-1], lambda x: x[:32], lambda x: x[:-1] + b"?"])
def test_a_damaged_entry_is_rebuilt(folder, damage):
    cache.fetch("name", lambda: b"code")
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.fetch("name", lambda: b"again") == b"again"
    assert cache.fetch("name", never) == b"again"


# It loads the module alone, since sixteen imports of PyTorch would spread the processes apart.
WORKER = f"""
import os, runpy, sys, types
sys.modules["warpsmith"] = types.ModuleType("warpsmith")
sys.modules["warpsmith"].__path__ = [{str(Path(cache.__file__).parents[1])!r}]
cache = runpy.run_path({cache.__file__!r})
print(flush=True)
sys.stdin.read()
"""


def start(code):
    pipe = subprocess.PIPE
    process = subprocess.Popen([sys.executable, "-W", "error", "-c", WORKER + code], stdin=pipe, stdout=pipe)
    process.stdout.readline()
    return process


def test_sixteen_processes_on_a_cold_cache(folder):
    code = "for i in range(50): assert cache['fetch'](str(i), lambda: b'%d' % i * 99999) == b'%d' % i * 99999"
    processes = [start(code) for _ in range(16)]
    for process in processes:
        process.stdin.close()
    assert [process.wait() for process in processes] == [0] * 16
    assert len(list(folder.iterdir())) == 50


@pytest.mark.parametrize(
    "code",
    [
        "cache['fetch']('name', lambda: os.kill(os.getpid(), 9))",
        "os.replace = os.rename = lambda *_: os.kill(os.getpid(), 9); cache['fetch']('name', lambda: b'old')",
    ],
    ids=["compiling", "writing"],
)
def test_a_killed_process_leaves_nothing_in_the_way(code):
    process = start(code)
    process.stdin.close()
    assert process.wait() == -9
    assert cache.fetch("name", lambda: b"code") == b"code"


@pytest.mark.parametrize("number", [errno.EROFS, errno.ENOSPC])
def test_an_unwritable_folder_warns_once(monkeypatch, folder, number):
    def refuse(path, content):
        path.touch()
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(Path, "write_bytes", refuse)
    with pytest.warns(RuntimeWarning, match=os.strerror(number)) as caught:
        assert [cache.fetch(name, name.encode) for name in "abc"] == [b"a", b"b", b"c"]
    assert len(caught) == 1
    assert list(folder.iterdir()) == []


@pytest.mark.each_triton
def test_compiling_needs_no_home(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.delenv("WARPSMITH_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "file"))
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert plan_of(*META.factors(32, 32, 32)).binaries()[0].cubin
    assert [warning.category for warning in caught] == [RuntimeWarning]


@pytest.mark.each_triton
def test_what_decides_the_code_decides_the_entry(folder, monkeypatch):
    def entries(layout="nn", dtype=BF16, gpu=H100, m=32):
        plan_of(*META.factors(m, 32, 32, layout, dtype), gpu).binaries()
        return len(list(folder.iterdir()))

    assert [entries(), entries(), entries(m=31)] == [1, 1, 1]
    assert [entries(dtype=FP16), entries(layout="nt"), entries(gpu=KNOWN_GPUS[80])] == [2, 3, 4]
    monkeypatch.setattr(triton_compiler.triton, "__version__", "another")
    assert entries() == 5


@pytest.mark.each_triton
@pytest.mark.parametrize("change", [("+ 1", "+ 2"), ("(3)", "(4)"), ("x: int; y: int", "y: int; x: int")])
def test_a_changed_helper_constant_or_tuple_is_a_miss(tmp_path, monkeypatch, change):
    source = (
        "import typing, triton, triton.language as tl\n"
        "STEP = tl.constexpr(3)\n"
        "class Pair(typing.NamedTuple):\n    x: int; y: int\n"
        "@triton.jit\ndef helper(i):\n    return Pair(i + 1, i * STEP).x + STEP\n"
        "@triton.jit\ndef kernel(out):\n    tl.store(out, helper(tl.program_id(0)))\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    cubins = set()
    for name, text in (("first", source), ("second", source.replace(*change))):
        (tmp_path / f"{name}.py").write_text(text)
        importlib.invalidate_caches()
        program = TritonProgram(importlib.import_module(name).kernel)
        del sys.modules[name]
        cubins.add(program.compile(split((Pointer(0, FP16),), []), H100).cubin)
    assert len(cubins) == 2


@pytest.mark.each_triton
def test_kernels_that_are_compiled_side_by_side_are_those_compiled_in_turn(tmp_path, monkeypatch):
    spec = registry.find_spec("rms_norm_backward")
    route = spec.route(spec.make(spec.case((4096, 328), "fp16"), NOWHERE), H100)
    plan, stderr = route.choice.plan(route.problem, H100), os.fstat(2)
    expected = [one.ptx for one in plan.binaries()]
    monkeypatch.setenv("WARPSMITH_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(ahead, "_met", set())
    ahead.start(plan.launches, H100)
    ahead.finish()
    assert os.path.samestat(os.fstat(2), stderr)
    monkeypatch.setattr("warpsmith.runtime.triton.compiler.compile_triton", lambda *_: pytest.fail("it compiled again"))
    assert len(expected) > 1
    assert [ahead.binary_of(one.program, split(one.arguments, []), H100).ptx for one in plan.launches] == expected


@pytest.mark.each_triton
def test_a_compile_that_was_interrupted_in_the_background_is_done_again(monkeypatch):
    def interrupted(*_):
        attempts.append(threading.current_thread())
        raise CompileError("ptxas failed")

    spec, attempts = registry.find_spec("rms_norm"), []
    route = spec.route(spec.make(spec.case((8, 64), "fp16"), NOWHERE), H100)
    (launch,) = route.choice.plan(route.problem, H100).launches
    job = (launch.program, split(launch.arguments, []), H100)
    monkeypatch.setattr(triton_compiler, "_failures", {})
    with monkeypatch.context() as patch:
        patch.setattr(triton_compiler, "_assemble", interrupted)
        ahead.in_background(ahead._compile, job, H100).join()
    assert len(attempts) == 1
    assert ahead.binary_of(*job).cubin


def test_an_exit_waits_for_a_compile_that_a_daemon_started():
    compilers = []
    daemon = threading.Thread(target=lambda: compilers.append(ahead.in_background(int)), daemon=True)
    daemon.start()
    daemon.join()
    assert [one.daemon for one in compilers] == [False]


@pytest.fixture
def compiled(monkeypatch):
    """Plans load as on an H100, and neither compile nor run. It lists the thread of each piece of code."""
    threads = []

    def load(plan):
        ahead.start(plan.launches, plan.device)
        for one in plan.launches:
            if (job := (one.program, split(one.arguments, []), plan.device)) not in loaded:
                loaded[job] = ahead.binary_of(*job)
        return lambda operands: None

    loaded = {}
    for name, empty in (("_met", set()), ("_binaries", {}), ("_compilers", {})):
        monkeypatch.setattr(ahead, name, empty)
    for kind in (TritonProgram, CudaProgram):
        monkeypatch.setattr(kind, "compile", lambda *_: threads.append(threading.current_thread()) or "code")
    monkeypatch.setattr(Plan, "load", load)
    forget_plans()
    with ws.emulate("sm_90"):
        yield threads
    ahead.finish()
    forget_plans()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: ws.attention(x, x, x, is_causal=True),
        lambda x, w: ws.rms_norm(x, (64,), w[0]),
        lambda x, w: mlp(x, w, w, w),
    ],
)
def test_a_backward_pass_compiles_in_the_background_after_its_forward_pass(function, compiled):
    x, w = (torch.zeros(shape, dtype=torch.bfloat16, requires_grad=True) for shape in ((2, 2, 1024, 64), (64, 64)))
    out = function(x, w)
    ahead.finish()
    count, unused = len(compiled), len(ahead._binaries)
    out.backward(torch.zeros_like(out))
    assert unused > 0
    assert (len(compiled), len(ahead._binaries)) == (count, 0)


def test_inference_compiles_no_backward_pass(compiled):
    ws.rms_norm(torch.zeros(8, 64), (64,))
    ahead.finish()
    assert compiled == [threading.current_thread()]
