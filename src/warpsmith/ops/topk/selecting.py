"""Three ways to find the highest keys of a tile's rows. In each, the first of equal keys wins."""

import triton
import triton.language as tl

LAST = tl.constexpr(-(2**31))  # the key of what lies beyond a row
LOW_BITS = tl.constexpr(2**31 - 1)


@triton.jit
def best(keys: tl.tensor, nodes: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """The K nodes with the highest keys, in order, by a bitonic sort of keys that carry their nodes."""
    ranked = tl.topk((keys.to(tl.int64) << 32) | (nodes ^ LOW_BITS).to(tl.int64), K)
    return ranked.to(tl.int32) ^ LOW_BITS


@triton.jit
def best_in_turn(keys: tl.tensor, nodes: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """The same for a small K, by taking the highest out K times. From sm_80 a warp's maximum is one instruction."""
    kept = tl.zeros((keys.shape[0], K), tl.int32)
    for rank in tl.static_range(K):
        node = tl.min(tl.where(keys == tl.max(keys, 1, keep_dims=True), nodes, LOW_BITS), 1, keep_dims=True)
        keys = tl.where(nodes == node, LAST, keys)
        kept = tl.where(tl.arange(0, K)[None, :] == rank, node, kept)
    return kept


@triton.jit
def count(marks: tl.tensor) -> tl.tensor:
    return tl.sum(marks.to(tl.int32))


@triton.jit
def threshold_of(keys: tl.tensor, k: tl.tensor, floor: tl.tensor) -> tl.tuple:
    """A value that at least k keys reach, and how many do. If more do, it is the k-th highest.

    It is found by bisection from `floor`, which is one that k keys reach, or LAST.
    """
    low, high = floor, tl.max(keys)
    if floor == LAST:
        low = tl.min(tl.where(keys == LAST, LOW_BITS, keys))
    reaching = count(keys >= low)
    while (reaching > k) & (low < high):
        middle = (low | high) - ((low ^ high) >> 1)  # their mean, rounded up, with no overflow
        found = count(keys >= middle)
        low, high = tl.where(found >= k, middle, low), tl.where(found >= k, high, middle - 1)
        reaching = tl.where(found >= k, found, reaching)
    return low, reaching


@triton.jit
def narrow(
    keys: tl.tensor, nodes: tl.tensor, k: tl.tensor, floor: tl.tensor, winners: tl.tensor, THREADS: tl.constexpr
) -> tl.tensor:
    """Leaves the best k nodes of one row in `winners`, in no order, and returns a key that they reach.

    It is fastest where the keys are dealt to the THREADS one by one. Each then fills one stretch of `winners`, and only
    their counts cross between them.
    """
    threshold, reaching = threshold_of(keys, k, floor)
    if reaching > k:  # of those on the threshold, the first take what room is left
        tied = tl.where(keys == threshold, -nodes, LAST)
        cut, _ = threshold_of(tied, k - count(keys > threshold), tl.full((), LAST, tl.int32))
        keys = tl.where((keys == threshold) & (tied < cut), LAST, keys)
    wins = tl.reshape((keys >= threshold).to(tl.int32), (keys.numel // THREADS, THREADS))
    places = tl.cumsum(tl.sum(wins, 0), 0)[None, :] - tl.cumsum(wins, 0)
    tl.store(winners + tl.reshape(places, keys.shape), nodes, mask=keys >= threshold)
    tl.debug_barrier()  # other threads read them next
    return threshold
