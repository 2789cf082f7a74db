"""The loop of `split_kernel.py` on wgmma, as a sibling of the Hopper GEMM."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from warpsmith.ops.gemm.halves import LOW, RUN
from warpsmith.ops.gemm.hopper_kernel import accumulator
from warpsmith.ops.gemm.schedule import Work
from warpsmith.ops.gemm.sibling_kernel import ROWS, Feed, tall_rows, wide_part
from warpsmith.ops.gemm.split_kernel import judge
from warpsmith.primitives.ring import receive, release
from warpsmith.primitives.wgmma import indices


@gluon.jit
def sum_halves(
    feed: Feed, extras: gl.tuple, work: Work, top: gl.tensor, left: gl.tensor, SKIP: gl.constexpr
) -> gl.tuple:
    of_a, of_b, verdicts = extras
    total = accumulator(feed.wide[0], ROWS)
    large, small = total, total  # the small terms weigh too little for their truncation to matter
    for k in range(work.steps):
        slot = receive(feed.pipeline.ring, feed.step + k)
        a, b = tall_rows(feed, slot, SKIP), wide_part(feed, slot, 0)
        a_high, a_low = a.slice(0, RUN, 1), a.slice(RUN, RUN, 1)
        b_high, b_low = b.slice(0, RUN, 1).permute((1, 0)), b.slice(RUN, RUN, 1).permute((1, 0))
        next_large = hopper.warpgroup_mma(a_high, b_high, large, use_acc=False, is_async=True)
        next_small = hopper.warpgroup_mma(a_high, b_low, small, is_async=True)
        next_small = hopper.warpgroup_mma(a_low, b_high, next_small, is_async=True)
        large = hopper.warpgroup_mma_wait(2, deps=[next_large])
        total += large  # while the small terms run
        small = hopper.warpgroup_mma_wait(0, deps=[next_small])
        release(feed.pipeline.ring, feed.step + k)

    rows, cols = indices(total, top, left)
    total, is_sound = judge(total + LOW * small, small, of_a, of_b, work.batch, rows, cols)
    is_sound = gl.min(gl.min(is_sound, 1), 0)
    gl.store(verdicts + feed.unit * (feed.tall.ROWS // ROWS) + SKIP // ROWS, is_sound)
    return (total,), is_sound != 0
