"""What the tests share."""

import math
import re
import struct
import subprocess
import sys
from typing import NamedTuple

import pytest
import torch
from typer.testing import CliRunner

import warpsmith as ws
from warpsmith.cli import app
from warpsmith.lab.correctness.checker import check, compare
from warpsmith.runtime import registry
from warpsmith.runtime.arguments import parameter_codes, split
from warpsmith.runtime.device import H100, TARGETS, current_target, device_at
from warpsmith.runtime.plan_cache import forget_plans
from warpsmith.runtime.program import shared_bytes
from warpsmith.runtime.spec import Call

GEMM = registry.find_spec("gemm")
MEMORY_BOUND = [
    op
    for op in registry.op_names()
    if not op.startswith(("gemm", "attention", "conv", "grouped", "mlp", "normed_mlp", "linears"))
    and op != "moe"
    and "quantize" not in op
]
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
GPU_ARCH = device_at(0).arch if torch.cuda.is_available() else None  # that of WARPSMITH_TARGET, if it is set
TESTED_ARCH = GPU_ARCH or TARGETS.get(current_target())  # with no GPU, the target's PTX is emulated
HALF = FP16 if TESTED_ARCH == 75 else BF16  # the 16-bit dtype that its tensor cores take
needs = pytest.mark.needs  # one of the FEATURES of conftest.py

VIEWS = {
    "transposed": lambda t, *shape: t.randn(*shape[::-1]).permute(*reversed(range(len(shape)))),
    "sliced": lambda t, *shape: t.randn(*(size + 5 for size in shape))[(slice(1, -4),) * len(shape)],
    "stepped": lambda t, *shape: t.randn(*(3 * size for size in shape))[(slice(None, None, 3),) * len(shape)],
    "rows expanded": lambda t, *shape: t.randn(shape[-1]).expand(shape),
    "columns expanded": lambda t, *shape: t.randn(*shape[:-1], 1).expand(shape),
    "scalar expanded": lambda t, *shape: t.randn().expand(shape),
    "overlapping": lambda t, *shape: t.randn(8 * sum(shape)).as_strided(shape, (*[8] * len(shape[1:]), 1)),
    "one element in": lambda t, *shape: t.randn(math.prod(shape) + 1)[1:].view(shape),
    "negated lazily": lambda t, *shape: torch._neg_view(t.randn(*shape)),
}


class Target(NamedTuple):
    place: str
    kernel: str | None = None
    dtype: torch.dtype = BF16

    @property
    def arch(self):
        return device_at(-1 if self.place == "cpu" else 0).arch

    def randn(self, *shape, dtype=None, **options):
        return torch.randn(shape, dtype=dtype or self.dtype, device=self.place, **options)

    def factors(self, m, n, k, layout="nn", dtype=None):
        a = self.randn(m, k, dtype=dtype) if layout[0] == "n" else self.randn(k, m, dtype=dtype).T
        b = self.randn(k, n, dtype=dtype) if layout[1] == "n" else self.randn(n, k, dtype=dtype).T
        return a, b

    def using(self, settings):
        return self._replace(kernel=f"{self.kernel or 'portable'}:{settings}")

    def gemm(self, a, b, **options):
        return ws.gemm(a, b, kernel=self.kernel, **options)

    def check(self, a, b, **options):
        """Runs on poisoned, guarded memory, and holds every element to the spec's bound."""
        assert check(GEMM, Call(ws.gemm, (a, b), options).using(self.kernel)).fault is None


def call_of(function, *args, **options):
    call = Call(function, args, options)
    return registry.spec_of(call), call


def assert_right(function, *args, **options):
    """Runs an op on poisoned, guarded memory, and holds every element to its spec's bound."""
    assert check(*call_of(function, *args, **options)).fault is None


def pattern(y):
    """An incoming gradient that every dtype holds exactly."""
    return (torch.arange(y.numel(), device=y.device) * 5 % 7 - 2.5).to(y.dtype).view(y.shape)


def assert_near(result, wanted, *dtypes):
    """Within a few roundings of the largest element, in the coarsest of these dtypes."""
    share = max(1e-4, *(4 * torch.finfo(dtype).eps for dtype in dtypes))
    size = float(wanted.double().nan_to_num(0, 0, 0).abs().max()) if wanted.numel() else 0
    torch.testing.assert_close(result.double(), wanted.double(), rtol=0, atol=share * size + 1e-5, equal_nan=True)


def lessons(op, *courses):
    return registry.lesson_names(op, courses or None)


def assert_product(result, a, b, **options):
    assert compare(result.detach(), GEMM.expected(Call(ws.gemm, (a, b), options))).fault is None


def route_of(a, b, gpu=H100, **options):
    return GEMM.route(Call(ws.gemm, (a, b), options), gpu)


def plan_of(a, b, gpu=H100, **options):
    _, choice, problem, _, _ = route_of(a, b, gpu, **options)
    return choice.kernel.plan(problem, choice.config, gpu)


def under_each_triton(values, *chosen):
    """As parameters, of which only the chosen have the mark `each_triton`."""
    marks = [[pytest.mark.each_triton] * (one in chosen) for one in values]
    assert sum(map(len, marks)) == len(chosen)
    spread = [one if isinstance(one, tuple) else (one,) for one in values]
    return [pytest.param(*one, marks=own) for one, own in zip(spread, marks, strict=True)]


def barrier_offsets(binary):
    """Where a Triton kernel's barriers are in shared memory."""
    found = []
    for register in re.findall(r"mbarrier\.init\S* \[(%r\d+)\]", binary.ptx):
        offset = re.search(rf"add\.s32\s+{register}, %r\d+, (\d+);", binary.ptx)
        found.append(int(offset[1]) if offset else 0)
    return found


def accesses_before_the_wait(binary):
    """The loads and stores of global memory that some path reaches while the previous kernel may still be running."""
    lines = [line.strip() for line in re.sub(r"/\*.*?\*/", "", binary.sass).splitlines()]
    labels = {line[:-1]: place for place, line in enumerate(lines) if line.endswith(":")}
    reached, waiting = set(), [labels[binary.name]]
    while waiting:
        place = waiting.pop()
        if place in reached or place == len(lines):
            continue
        reached.add(place)
        waiting += [labels[target] for target in re.findall(r"(?:BRA|CALL).*`\((\S+)\)", lines[place])]
        if not re.match(r"ACQBULK|EXIT|RET|BRA `", lines[place]):  # the first is the wait
            waiting.append(place + 1)
    return [lines[place] for place in reached if re.search(r"\b(LDG|STG|ATOMG|REDG|UTMALDG|UTMASTG)", lines[place])]


def sound_binaries(plan, spilled_bytes=0, loads_early=False):
    """Each launch's binary, once it has passed what every kernel must."""
    for launch, binary in plan.compiled():
        packed = [struct.calcsize(f"<{code}") for code in parameter_codes(split(launch.arguments, []))]
        assert binary.parameter_bytes == packed + [8] * launch.program.hidden_pointers
        assert shared_bytes(launch, binary) <= plan.device.shared_bytes
        assert binary.spilled_bytes <= spilled_bytes, binary.name
        assert not binary.serialises_wgmma
        assert ("griddepcontrol.wait" in binary.ptx) == launch.is_dependent
        # In Triton, one partition waits and the others follow it through a barrier.
        if launch.is_dependent and launch.block and not loads_early:
            assert not accesses_before_the_wait(binary), binary.name
        if "mbarrier.init" in binary.ptx and launch.block is None:  # see `primitives.ring.barriers`
            assert min(barrier_offsets(binary)) > binary.shared_bytes - 4096, "a barrier lies among the tiles"
    return plan.binaries()


def compiled(function, device, **options):
    backend = "inductor" if device.place == "cuda" else "aot_eager"
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def captured(function):
    """A CUDA graph and its results. The plans are made during the capture, and evicted after it."""
    graph = torch.cuda.CUDAGraph()
    forget_plans()
    with torch.cuda.graph(graph):  # in which nothing may wait for the GPU
        results = function()
    forget_plans()
    return graph, results


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def run_python(code, env=None):
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=env)
    assert result.returncode == 0, result.stderr
    return result
