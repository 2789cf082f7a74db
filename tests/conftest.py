import collections
import contextlib
import fcntl
import gc
import os
import sys
import warnings
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from support import BF16, FP16, GPU_ARCH, HALF, TESTED_ARCH, Target, needs

import warpsmith as ws
from warpsmith.runtime import tuning
from warpsmith.runtime.device import current_target, device_at
from warpsmith.runtime.dispatch import strict
from warpsmith.runtime.triton.program import TritonProgram

ROOT = Path(__file__).parent.parent

# The architectures that have each.
FEATURES = {
    "wgmma": [90],
    "clusters": range(90, 1000),
    **dict.fromkeys(("tf32", "cp.async", "sparse tensor cores", "tensor cores that Triton uses"), range(80, 1000)),
}

# Child processes inherit these. The cache is addressed by content, so runs can share it.
os.environ.setdefault("WARPSMITH_CACHE_DIR", str(ROOT / ".pytest_cache" / "kernels"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--every-config", action="store_true", help="compile every config for every architecture")


@pytest.hookimpl(trylast=True)  # after -m and -k, so that the shards are even
def pytest_collection_modifyitems(items):
    shard, shards = map(int, os.environ.pop("WARPSMITH_SHARD", "0/1").split("/"))
    items[:] = items[shard::shards]
    for item in items:
        is_on_gpu = item.get_closest_marker("gpu") is not None
        if is_on_gpu and not GPU_ARCH:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        elif TESTED_ARCH and (is_on_gpu or not GPU_ARCH):
            for feature in (marker.args[0] for marker in item.iter_markers("needs")):
                if TESTED_ARCH not in FEATURES[feature]:
                    item.add_marker(pytest.mark.skip(reason=f"sm_{TESTED_ARCH} has no {feature}"))


@pytest.fixture(autouse=True)
def _no_fallback(request):
    if "fallback_allowed" in request.fixturenames:
        yield
    else:
        with strict(), warnings.catch_warnings(action="error", category=ws.FallbackWarning):  # for autograd's threads
            yield


@pytest.fixture(autouse=True)
def _memory_returned(request, tmp_path_factory):
    """The workers share one GPU, so none may keep the gigabytes of a heavy test, nor what it compiled."""
    with contextlib.ExitStack() as held:
        if request.node.get_closest_marker("huge") and torch.cuda.is_available():
            fcntl.flock(
                held.enter_context((tmp_path_factory.getbasetemp().parent / "huge.lock").open("w")), fcntl.LOCK_EX
            )
        yield
        if not request.node.get_closest_marker("heavy"):
            return
        if "torch._dynamo" in sys.modules:
            torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def _no_capture_without_caching(monkeypatch):
    """As under memcheck. Each allocation then waits for the GPU, and the capture that fails spoils later tests."""

    class Skipping(torch.cuda.CUDAGraph):
        def __new__(cls, *args, **kwargs):
            pytest.skip("a CUDA graph needs the caching allocator")

    if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING"):
        monkeypatch.setattr(torch.cuda, "CUDAGraph", Skipping)


@pytest.fixture
def fallback_allowed(monkeypatch):
    monkeypatch.setattr("warpsmith.runtime.dispatch._warned", set())


@pytest.fixture(autouse=True)
def _own_files(tmp_path_factory, monkeypatch):
    """No test reads or writes the user's logs and tuned configs."""
    folder = tmp_path_factory.mktemp("user")
    monkeypatch.setenv("WARPSMITH_LOG_DIR", str(folder / "logs"))
    monkeypatch.setenv("WARPSMITH_TUNING", str(folder / "tuning.json"))
    tuning._index.cache_clear()


def _enter(place, kernel, dtype=BF16):
    torch.manual_seed(0)
    if place == "cuda":
        yield Target(place, kernel, dtype)
    else:
        with ws.emulate(gpu=None if GPU_ARCH else current_target()):
            yield Target(place, kernel, dtype)


def _on_gpu(kernel, dtype=BF16):
    marks = [pytest.mark.gpu, needs("wgmma")] if kernel == "hopper" else [pytest.mark.gpu]
    return pytest.param(("cuda", kernel, dtype), id=f"gpu-{kernel or 'default'}", marks=marks)


_EMULATED = pytest.param(("cpu", None), id="emulated")
# On a GPU with no kernel named hopper, an ordinary call in the dtype of its tensor cores.
_FASTEST = _on_gpu("hopper") if GPU_ARCH in (90, None) else _on_gpu(None, HALF)


@pytest.fixture(params=[_EMULATED, _on_gpu("portable"), _FASTEST])
def target(request):
    """Each kernel, on each device that can run it."""
    yield from _enter(*request.param)


@pytest.fixture(params=[_EMULATED, _on_gpu(None)])
def device(request):
    """An ordinary call, on each device."""
    yield from _enter(*request.param)


@pytest.fixture(params=[_on_gpu("portable"), _FASTEST])
def gpu(request):
    """Each kernel, on the GPU."""
    yield from _enter(*request.param)


@pytest.fixture(params=[pytest.param(("cpu", "simt"), id="emulated"), _on_gpu("simt")])
def simt(request):
    yield from _enter(*request.param)


@pytest.fixture(params=["sm_75", "sm_80", pytest.param("gpu", marks=pytest.mark.gpu)])
def mma(request):
    """The kernels on mma.sync in float16: emulated with each kind of pipeline, and on a GPU that is given them."""
    torch.manual_seed(0)
    if request.param != "gpu":
        with ws.emulate(gpu=request.param):
            yield Target("cpu", "mma", FP16)
    elif device_at(0).has_only_mma_sync:
        yield Target("cuda", "mma", FP16)
    else:
        pytest.skip("set WARPSMITH_TARGET to run it on this GPU")


@pytest.fixture(params=[_on_gpu("hopper")])
def hopper(request):
    yield from _enter(*request.param)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    """For tests of what surrounds the kernels. On the CPU the ops are PyTorch's, and far quicker than emulation."""
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def launches(monkeypatch):
    """Counts the emulated launches of each Triton kernel."""
    counts, emulate = collections.Counter(), TritonProgram.emulate

    def counting(program, *arguments):
        counts[program.function.__name__] += 1
        emulate(program, *arguments)

    monkeypatch.setattr(TritonProgram, "emulate", counting)
    return counts
