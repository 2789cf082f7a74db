"""How the Hopper kernels mask a block of scores, which has a row for each query or, with BY_KEYS, for each key.

A thread holds a few scattered elements of two rows, so reading the mask itself would take dozens of loads for each
block. A boolean mask comes instead as the bits of its summary, a word for 32 columns. An additive one comes by TMA,
unless it is only one row or one column.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from warpsmith.ops.attention.dropout import Dropout, key_words, threshold
from warpsmith.ops.attention.hopper.boxes import allocate, matrix
from warpsmith.ops.attention.scoring import Block, Mask, mask_addresses
from warpsmith.ops.attention.summary import WORD, index_of
from warpsmith.primitives.masking import Sequence, is_on_edge, mask_keys, mask_queries
from warpsmith.primitives.wgmma import indices
from warpsmith.runtime.triton.gluon_compat import tma_load


class Masks(NamedTuple):
    """A kernel argument. What the call does not have is False."""

    summary: Any
    bias: Any  # the TMA descriptor of an additive mask
    bias_steps: Any  # for its batch and its heads: 1, or 0 if it is broadcast
    key_bias: Any  # a `scoring.Mask` that is added, and is the same for all queries
    query_bias: Any  # or for all keys


class Corner(NamedTuple):
    """Where a warpgroup's block of scores begins."""

    batch: Any
    head: Any
    query: Any
    key: Any


@gluon.jit
def allocate_bias(masks: Masks, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    if masks.bias is False:
        return 0
    else:
        return allocate(masks.bias, COUNT)


@gluon.constexpr_function
def bias_bytes(bias: gl.base_value) -> int:
    return 0 if bias is False else bias.block_type.nbytes


@gluon.jit
def load_bias(
    masks: Masks, corner: Corner, landed: gl.shared_memory_descriptor, buffers: gl.base_value, slot: gl.tensor
) -> None:
    if masks.bias is not False:
        steps = masks.bias_steps
        box = (corner.batch * steps[0], corner.head * steps[1], corner.query, corner.key)
        tma_load(masks.bias, box, landed, buffers.index(slot))


@gluon.jit
def load_line(mask: Mask, corner: Corner, queries: gl.tensor, keys: gl.tensor) -> gl.tensor:
    addresses, inside = mask_addresses(mask, Block(corner.batch, corner.head, 0, queries, keys))
    return gl.load(addresses, mask=inside, other=0.0).to(gl.float32)


@gluon.jit
def add_bias(
    scores: gl.tensor, masks: Masks, corner: Corner, buffers: gl.base_value, slot: gl.tensor, BY_KEYS: gl.constexpr
) -> gl.tensor:
    if masks.key_bias is not False:
        scores += load_line(masks.key_bias, corner, 0, corner.key + indices(scores, 0, 0)[0 if BY_KEYS else 1])
    if masks.query_bias is not False:
        scores += load_line(masks.query_bias, corner, corner.query + indices(scores, 0, 0)[1 if BY_KEYS else 0], 0)
    if masks.bias is not False:
        bias = matrix(buffers.index(slot))
        if BY_KEYS:
            bias = bias.permute((1, 0))
        scores += bias.load(scores.type.layout).to(gl.float32)
        hopper.fence_async_shared()  # TMA will refill it, through the async proxy
    return scores


@gluon.jit
def load_bits(masks: Masks, corner: Corner, is_partial: gl.tensor, like: gl.tensor, BY_KEYS: gl.constexpr) -> gl.tuple:
    """For a block of the shape and layout of `like`, each row's words. There are none without a boolean mask."""
    ROWS: gl.constexpr = like.shape[0]
    COLS: gl.constexpr = like.shape[1]
    words = ()
    if masks.summary is not False and masks.summary.bits is not False:
        row = corner.key if BY_KEYS else corner.query
        col = corner.query if BY_KEYS else corner.key
        block = index_of(masks.summary.block_strides, corner.batch, corner.head, row // ROWS, col // COLS)
        rows = masks.summary.bits + block * (ROWS * COLS // WORD) + indices(like, 0, 0)[0]
        for i in gl.static_range(COLS // WORD):
            words += (gl.load(rows + i * ROWS, mask=is_partial, other=0),)
    return words


@gluon.jit
def apply_bits(scores: gl.tensor, words: gl.tuple) -> gl.tensor:
    """`constant` is known at compile time, so each score tests one fixed bit, as in `masking.keep_between`."""
    cols = indices(scores, 0, 0)[1]
    own, constant = cols & 6, cols & ~6
    word = words[0] >> own
    for i in gl.static_range(1, len(words)):
        word = gl.where(constant // WORD == i, words[i] >> own, word)
    return gl.where(word & (1 << constant % WORD) != 0, scores, float("-inf"))


@gluon.jit
def hide(
    scores: gl.tensor, seq: Sequence, corner: Corner, is_partial: gl.tensor, words: gl.tuple, BY_KEYS: gl.constexpr
) -> gl.tensor:
    """Sets to -inf what a boolean mask or the band hides. Most blocks take neither branch."""
    if len(words) > 0:  # noqa: SIM102 (the first is decided at compile time)
        if is_partial:
            scores = apply_bits(scores, words)
    top, left = corner.query, corner.key
    if BY_KEYS:
        if is_on_edge(seq, top, top + scores.shape[1], left, left + scores.shape[0]):
            keys, cols = indices(scores, left, 0)
            scores = mask_queries(scores, seq, keys, top, cols)
    elif is_on_edge(seq, top, top + scores.shape[0], left, left + scores.shape[1]):
        queries, cols = indices(scores, top, 0)
        scores = mask_keys(scores, seq, queries, left, cols)
    return scores


@gluon.jit
def drop(
    x: gl.tensor, dropout: Dropout, query_words: gl.tensor, first_key: gl.tensor, BY_KEYS: gl.constexpr
) -> gl.tensor:
    """Zeroes P or dP where dropout does. The caller scales up the rest.

    In PTX, the comparison stays beside its select. LLVM would make all comparisons first, and run out of predicates.
    """
    products = query_words * key_words(dropout, indices(x, first_key, first_key)[0 if BY_KEYS else 1])
    SELECT: gl.constexpr = "{ .reg .pred kept; setp.ge.u32 kept, $2, $3; selp.f32 $0, $1, 0f00000000, kept; }"
    return gl.inline_asm_elementwise(SELECT, "=f,f,r,r", [x, products, threshold(dropout)], gl.float32, True, 1)
