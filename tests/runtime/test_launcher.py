"""What the launcher hands to the driver, seen by a stand-in for the driver."""

import ctypes
import struct
from types import SimpleNamespace

import pytest
import torch
from support import FP32

from warpsmith.runtime.arguments import Const, Int, Pointer, Scalar, Tiled
from warpsmith.runtime.binary import Binary
from warpsmith.runtime.device import H100, Device
from warpsmith.runtime.launch import driver, launcher
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.plan_cache import PlanCache
from warpsmith.runtime.program import Launch

OURS, GREEN, STREAM = 0x1000, 0x1001, 0x2000


class Precompiled:
    hidden_pointers = 1

    def __init__(self, shared_bytes=512):
        self.binary = Binary("kernel", 128, shared_bytes, [([8, 8], 0)], "", "", b"")

    def compile(self, signature, device):
        return self.binary


@pytest.fixture
def gpu_stand_in(monkeypatch):
    seen = SimpleNamespace(launches=[], contexts=[OURS], status=0)

    def launch(config, function, parameters, extra):
        cells = [ctypes.string_at(address, 128) for address in (ctypes.c_void_p * 12).from_address(parameters)]
        geometry = (config.gridDimX, config.gridDimY, config.blockDimX, config.sharedMemBytes)
        seen.launches.append((geometry, int(config.hStream), config.numAttrs, seen.contexts[-1], cells))
        return (seen.status,)

    for name, function in {
        "cuLaunchKernelEx": launch,
        "cuCtxGetCurrent": lambda: (0, seen.contexts[-1]),
        "cuCtxGetDevice": lambda: (0, 0 if seen.contexts[-1] in (OURS, GREEN) else 1),
        "cuCtxGetId": lambda context: (0, context),
        "cuCtxPushCurrent": lambda context: (0, seen.contexts.append(context)),
        "cuCtxPopCurrent": lambda: (0, seen.contexts.pop()),
        "cuGetErrorName": lambda status: (0, b"CUDA_ERROR_INVALID_VALUE"),
        "cuGetErrorString": lambda status: (0, b"invalid argument"),
    }.items():
        monkeypatch.setattr(launcher.cu, name, function)
    monkeypatch.setattr(driver, "primary_context", lambda index: OURS)
    monkeypatch.setattr(driver, "load", lambda binary, from_ptx: binary.name)
    monkeypatch.setattr(driver, "tensor_map", lambda *facts: b"m" * 128)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: STREAM, raising=False)
    return seen


def load(*arguments, program=None, early=False, scratch=()):
    plan = Plan(Device("GPU", 90, 4, H100.shared_bytes, 0, 0, torch.device("cuda", 0)), 2)
    plan.launches.append(Launch(program or Precompiled(), (3, 2, 1), arguments, early))
    plan.scratch += scratch
    return plan.load()


def test_the_frame_holds_each_calls_own_values(gpu_stand_in):
    tiled = Tiled(0, FP32, (16, 8), (8, 1), (8, 8))
    run = load(Pointer(0, FP32), (7, Const(5), None, Int(2**40)), Scalar(1), tiled, early=True)
    for tensor, scalar in ((torch.ones(1), 0.5), (torch.ones(1), -2.0)):
        run((tensor, scalar))
        geometry, stream, attributes, _, cells = gpu_stand_in.launches[-1]
        assert (geometry, stream, attributes) == ((3, 2, 128, 512), STREAM, 1)
        values = [struct.unpack_from(code, cell)[0] for code, cell in zip("QiqfQiiqqQ", cells, strict=False)]
        assert values == [tensor.data_ptr(), 7, 2**40, scalar, tensor.data_ptr(), 16, 8, 8, 1, 0]
        assert cells[4][8:] == b"m" * 120


def test_each_call_gets_scratch_of_its_own(gpu_stand_in, monkeypatch):
    made, guards = [], torch._C._dynamo.guards

    def empty(*layout):
        made.append(guards._empty_strided_cpu(*layout))
        return made[-1]

    monkeypatch.setattr(guards, "_empty_strided_cuda", empty)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 0, raising=False)
    run = load(Pointer(2, FP32), scratch=[48])
    for count in (1, 2):
        run((None, None))
        assert [x.nbytes for x in made] == [48] * count
        assert struct.unpack_from("Q", gpu_stand_in.launches[-1][4][0]) == (made[-1].data_ptr(),)


def test_another_current_device_is_left_as_it_was(gpu_stand_in):
    gpu_stand_in.contexts = [0x9999]
    load(1)(())
    assert (gpu_stand_in.launches[0][3], gpu_stand_in.contexts) == (OURS, [0x9999])


def test_a_context_that_the_user_made_current_gets_the_launch(gpu_stand_in):
    run = load(1)
    for context in (GREEN, OURS, GREEN):
        gpu_stand_in.contexts = [context]
        run(())
        assert gpu_stand_in.launches[-1][3] == context


def test_a_failed_launch_raises(gpu_stand_in):
    gpu_stand_in.status = 1
    with pytest.raises(RuntimeError, match="CUDA_ERROR_INVALID_VALUE: invalid argument"):
        load(1)(())


def test_too_much_shared_memory_is_refused_before_the_launch(gpu_stand_in):
    with pytest.raises(ValueError, match="needs 300000 bytes of shared memory"):
        load(1, program=Precompiled(300_000))


def test_the_plan_cache_forgets_its_oldest():
    plans = PlanCache(capacity=3)
    for key in range(5):
        plans.keep(key, key)
    assert list(plans) == [2, 3, 4]
