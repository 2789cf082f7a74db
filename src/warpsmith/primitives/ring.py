"""A ring of shared-memory stages, which TMA fills and other warps drain.

Both sides count the same steps. Step `s` uses slot `s % stages`, and each lap flips the barriers' phase.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier


class Ring(NamedTuple):
    full: Any  # completes when a slot's bytes have landed
    empty: Any  # completes when a slot has been read


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    """A partition counts as one arrival: it synchronises its warps, and then one thread arrives.

    Make none that the kernel does not use. Triton gives such a barrier's memory to a tile, but the GPU still takes it
    for a barrier, and writes it back over that tile when it switches to another process.
    """
    memory = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(memory.index(i), count=ARRIVALS)
    return memory


@gluon.jit
def make_ring(STAGES: gl.constexpr, READERS: gl.constexpr) -> Ring:
    return Ring(barriers(STAGES, 1), barriers(STAGES, READERS))


@gluon.jit
def wait_until_free(ring: Ring, step: gl.tensor) -> gl.tensor:
    STAGES: gl.constexpr = ring.full.shape[0]
    slot = step % STAGES
    # A new barrier counts the phase before its first as complete, so the first lap does not wait.
    mbarrier.wait(ring.empty.index(slot), (step // STAGES + 1) & 1)
    return slot


@gluon.jit
def claim(ring: Ring, step: gl.tensor, BYTES: gl.constexpr) -> gl.tensor:
    """The producer waits for a free slot, and says how many bytes will fill it."""
    slot = wait_until_free(ring, step)
    mbarrier.expect(ring.full.index(slot), BYTES)
    return slot


@gluon.jit
def receive(ring: Ring, step: gl.tensor) -> gl.tensor:
    """The consumer waits for a filled slot."""
    STAGES: gl.constexpr = ring.full.shape[0]
    slot = step % STAGES
    mbarrier.wait(ring.full.index(slot), step // STAGES & 1)
    return slot


@gluon.jit
def release(ring: Ring, step: gl.tensor) -> None:
    """The consumer hands back a slot."""
    mbarrier.arrive(ring.empty.index(step % ring.full.shape[0]))


@gluon.jit
def release_previous(ring: Ring, step: gl.tensor, pred: gl.tensor) -> None:
    """The consumer hands back the slot of the step before `step`, if `pred`."""
    STAGES: gl.constexpr = ring.full.shape[0]
    mbarrier.arrive(ring.empty.index((step + STAGES - 1) % STAGES), pred=pred)
