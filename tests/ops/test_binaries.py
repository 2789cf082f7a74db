"""What the memory-bound kernels compile to, and how they are chosen, with no GPU."""

import re

import pytest
from support import MEMORY_BOUND, sound_binaries, under_each_triton

from warpsmith.runtime import registry
from warpsmith.runtime.arguments import split
from warpsmith.runtime.device import H100, KNOWN_GPUS, NOWHERE


def plan_for(op, shape=None, gpu=H100, dtype="bf16", kernel=None):
    spec = registry.find_spec(op)
    route = spec.route(spec.make(spec.case(shape or spec.default_shapes[0], dtype), NOWHERE).using(kernel), gpu)
    return route.choice.plan(route.problem, gpu)


@pytest.mark.parametrize(
    "op",
    under_each_triton(
        [op for op in MEMORY_BOUND if not op.startswith("linear")],
        *("gelu", "softmax", "layer_norm_backward", "cross_entropy", "rope", "topk"),
    ),
)
@pytest.mark.slow
def test_each_moves_whole_vectors(op):
    plan = plan_for(op)
    _, main = max(zip(plan.launches, sound_binaries(plan), strict=True), key=lambda step: step[0].grid)
    assert re.search(r"(LDG|LDGSTS|STG)\.E[.\w]*\.128", main.sass)


@pytest.mark.parametrize("op", ["softmax", "layer_norm", "softmax_backward", "layer_norm_backward"])
def test_wide_rows_are_read_once_by_a_cluster(op):
    first = sound_binaries(plan_for(op, (4096, 32768)))[0]
    assert "rows_cluster" in first.name
    assert "LDGSTS" in first.sass


@pytest.mark.parametrize("arch", [arch for arch in KNOWN_GPUS if arch != 90])
def test_other_architectures(arch, request):
    """By default, only the kernels that take the most shared memory."""
    cases = [("layer_norm_backward", (512, 8192)), ("transpose", None)]
    if request.config.getoption("--every-config"):
        cases += [(op, None) for op in MEMORY_BOUND] + [("softmax", (64, 10**6)), ("topk", (4, 262144, 2048))]
    for op, shape in cases:
        assert plan_for(op, shape, KNOWN_GPUS[arch], "fp32").compiled()


@pytest.mark.parametrize("op", MEMORY_BOUND)
def test_new_lengths_need_only_a_handful_of_compiles(op):
    shape = registry.find_spec(op).default_shapes[0]
    shapes = [(*shape[:2], n, shape[3]) if "rope" in op else (n, *shape[1:]) for n in range(100, 151)]
    plans = [plan_for(op, one) for one in shapes]
    calls = [[x for part in getattr(plan, "plans", [plan]) for x in part.launches] for plan in plans]
    assert len({(x.program, split(x.arguments, [])) for call in calls for x in call}) <= 5 * max(map(len, calls))


@pytest.mark.parametrize("op", ["softmax", "layer_norm", "rms_norm_backward", "cross_entropy"])
def test_few_wide_rows_fill_the_gpu(op):
    assert max(launch.grid[0] for launch in plan_for(op, (1, 10**6)).launches) >= H100.sms


def test_a_cluster_of_one_block_sends_nothing_to_its_peers():
    (binary,) = sound_binaries(plan_for("layer_norm", (4096, 5120)))
    assert "rows_cluster" in binary.name
    assert "st.async" not in binary.ptx
