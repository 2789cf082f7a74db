"""Random valid calls of every public op, with an Array in place of each tensor."""

import functools
import math
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from warpsmith.lab.fuzzing.arrays import LAYOUTS, Array
from warpsmith.lab.fuzzing.draws import CHEAP_KINDS, COSTLY_KINDS, Draw, Trial
from warpsmith.ops._layout.rounding import ceil_div
from warpsmith.ops.attention.api import attention, attention_decode, attention_varlen
from warpsmith.ops.conv.api import conv2d
from warpsmith.ops.elementwise import api as elementwise
from warpsmith.ops.elementwise.activations import ACTIVATIONS
from warpsmith.ops.gemm.api import gemm, linear
from warpsmith.ops.gemm.checks import PRECISIONS
from warpsmith.ops.grouped.api import grouped_gemm
from warpsmith.ops.loss.api import cross_entropy, linear_cross_entropy
from warpsmith.ops.loss.operators import class_dim
from warpsmith.ops.moe.api import moe, route
from warpsmith.ops.quantized.api import quantize
from warpsmith.ops.quantized.formats import FORMATS, GRANULARITIES, scale_shape
from warpsmith.ops.quantized.int4.spec import int4_by_pytorch
from warpsmith.ops.quantized.spec import quantized_by_pytorch
from warpsmith.ops.quantized.tensor import Quantized
from warpsmith.ops.rope.api import rope
from warpsmith.ops.rows import api as rows
from warpsmith.ops.sparse.api import sparsify
from warpsmith.ops.topk.api import topk
from warpsmith.runtime import registry
from warpsmith.runtime.op import FLOATS
from warpsmith.runtime.spec import Call

Tensor = torch.Tensor
Fill = Callable[[Tensor], Tensor]

_ELEMENTS = 2**22  # of a result, so that many workers' float64 references fit on one GPU
_HALVES = (torch.float16, torch.bfloat16)
_FACTORS = (-1.5, 0.25, 0.75, 2.0)
_HEAD_WIDTHS = (64, 128) * 6 + (1, 8, 16, 32, 35, 40, 72, 80, 96, 160, 192, 256, 320, 512)


def _times(factor: float, plus: float = 0) -> Fill:
    return lambda x: x * factor + plus


def _summed_over(terms: int) -> Fill:
    """For a weight: keeps its products where activations curve, and within float16."""
    return _times(max(1, terms) ** -0.5)


def _below(count: int) -> Fill:
    return lambda x: (x.double().abs() * 1000 * count).long() % max(1, count)


def _listed(values: Any) -> Fill:
    return lambda x: torch.tensor(values, dtype=torch.int64, device=x.device).reshape(x.shape)


def _cuts(draw: Draw, total: int, count: int) -> list[int]:
    """Rising positions up to `total`, of which some repeat and the last is most often `total`."""
    cuts = sorted(draw.data.randint(0, total) for _ in range(count))
    if count > 2 and draw.data.random() < 0.3:
        cuts[1] = cuts[0]
    if count and draw.data.random() < 0.7:
        cuts[-1] = total
    return cuts


def _kernel(draw: Draw, op: str) -> str | None:
    names = registry.library_names(op)
    return draw.pick("kernel", [None] * (4 * len(names)) + ["portable", *names])


def _activation(draw: Draw) -> str | None:
    return draw.pick("activation", [None] * 5 + list(ACTIVATIONS))


def _shape(draw: Draw, ranks: tuple[int, ...], least: int = 0) -> list[int]:
    limits = {"outer": 4, "batch": 8, "rows": 4096, "cols": 131072}
    sizes = draw.sizes(_ELEMENTS, least, **limits)
    return sizes[len(sizes) - draw.pick("rank", ranks) :]


def _broadcast(draw: Draw, name: str, shape: list[int]) -> list[int]:
    """A shape that broadcasts to this one."""
    ways = {"whole": shape, "row": shape[-1:], "column": [*shape[:-1], 1][: len(shape)], "scalar": []}
    return ways[draw.pick(f"{name} broadcast", ["whole", *ways])]


def _epilogue(draw: Draw, shape: list[int], dtype: Any, columns: int) -> dict[str, Any]:
    """The options that `gemm` has beside those of `linear`, and its bias."""
    options: dict[str, Any] = {"alpha": draw.scalar("alpha", (1.0, *_FACTORS))}
    result = draw.dtype_beside("result", dtype)
    out = "new" if draw.trains else draw.pick("out", ["new", "new", "given", "c"])
    if draw.flag("bias"):
        options["bias"] = draw.array("bias", [columns], draw.dtype_beside("bias", dtype))
    if out != "new":
        options["out"] = draw.array("out", shape, result, written=True, fill=None if out == "c" else _times(math.nan))
    elif result != dtype:
        options["out_dtype"] = result
    if out == "c":
        options |= {"c": options["out"], "beta": draw.scalar("beta", (1.0, *_FACTORS))}
    elif draw.flag("c", 3):
        c = draw.array("c", _broadcast(draw, "c", shape), draw.dtype_beside("c", dtype))
        options |= {"c": c, "beta": draw.scalar("beta", (1.0, *_FACTORS))}
    return options


def _product_sizes(draw: Draw) -> tuple[list[int], int, int]:
    """The input's leading dimensions, N and K."""
    batch, m, n = draw.sizes(_ELEMENTS, batch=3, m=4096, n=4096)
    leading = [batch, m][2 - draw.pick("leading", [0, 1, 1, 1, 1, 1, 2, 2]) :]
    return leading, n, draw.size("k", 4096)


def _dense_options(draw: Draw, dtype: Any) -> dict[str, Any]:
    precision = draw.pick("precision", [None, *PRECISIONS]) if dtype == torch.float32 else None
    return {"activation": _activation(draw), "precision": precision, "kernel": _kernel(draw, "gemm")}


def _gemm(draw: Draw) -> Call:
    leading, n, k = _product_sizes(draw)
    dtype = draw.dtype()
    form = draw.pick("b", ["matrix"] * 4 + ["batch"] * 3 + ["vector"])
    batch = leading[:-1] if form == "batch" else []
    columns = [] if form == "vector" else [n]
    shape = [*leading, *columns]
    if batch and draw.flag("a broadcasts", 3):
        leading = [1, leading[-1]]
    a = draw.array("a", [*leading, k], dtype, "dense", "dense", "transposed")
    b = draw.array("b", [*batch, k, *columns], dtype, "dense", "transposed", fill=_summed_over(k))
    return Call(gemm, (a, b), _epilogue(draw, shape, dtype, math.prod(columns)) | _dense_options(draw, dtype))


def _linear_bias(draw: Draw, shape: list[int], dtype: Any) -> Array | None:
    form = draw.pick("bias", [None, None, "row", "row", "whole"])
    if form is None:
        return None
    return draw.array("bias", shape if form == "whole" else shape[-1:], draw.dtype_beside("bias", dtype))


def _linear(draw: Draw) -> Call:
    leading, n, k = _product_sizes(draw)
    dtype = draw.dtype()
    operands = draw.array("a", [*leading, k], dtype), draw.array("b", [n, k], dtype, fill=_summed_over(k))
    return Call(linear, operands, {"bias": _linear_bias(draw, [*leading, n], dtype)} | _dense_options(draw, dtype))


def _quantized(draw: Draw, name: str, shape: list[int], dtype: Any, formats: list[str], transposes: bool) -> Array:
    target = draw.dtype(f"{name} format", formats)
    granularity = draw.pick(f"{name} granularity", [x for x, rank in GRANULARITIES.items() if rank <= len(shape)])
    is_column_major = len(shape) > 1 and draw.layout(name, others=["transposed"]) == "transposed"

    def pack(x: Tensor) -> Quantized:
        packed = quantized_by_pytorch(x, target, granularity)
        if is_column_major:
            packed.data = packed.data.mT.contiguous().mT
        return packed.T if transposes else packed

    def fill(x: Tensor) -> Tensor:
        """Sizes differ from row to row and from group to group, so that a kernel must read the right scale."""
        steps = torch.arange(shape[-1], device=x.device) // 128 % 3
        return x * (1 + x[..., :1].abs() + steps) / (4 * max(1, shape[-1]) ** 0.5 if name == "b" else 2)

    return Array(name, tuple(shape), dtype, fill=fill, pack=pack)


def _gemm_quantized(draw: Draw) -> Call:
    leading, n, k = _product_sizes(draw)
    dtype = draw.dtype(options=_HALVES)
    formats = ["int8"] if draw.flag("integers") else ["e4m3", "e4m3", "e5m2"]
    is_gemm = draw.flag("gemm")
    if draw.flag("weight only"):
        a = draw.array("a", [*leading, k], dtype)
    else:
        a = _quantized(draw, "a", [*leading, k], dtype, formats, transposes=False)
    b = _quantized(draw, "b", [n, k], dtype, formats, transposes=is_gemm)
    options = {"activation": _activation(draw), "kernel": _kernel(draw, "gemm_quantized")}
    if is_gemm:
        return Call(gemm, (a, b), options | _epilogue(draw, [*leading, n], dtype, n))
    return Call(linear, (a, b), options | {"bias": _linear_bias(draw, [*leading, n], dtype)})


def _int4(name: str, shape: list[int], dtype: Any, transposes: bool = False) -> Array:
    def pack(x: Tensor) -> Quantized:
        packed = int4_by_pytorch(x)
        return packed.T if transposes else packed

    def fill(x: Tensor) -> Tensor:
        """Groups differ in size and in middle, so that a kernel must read the right scale and zero point."""
        steps = torch.arange(shape[-1], device=x.device) // 128 % 3
        return (x + x[:, :1] * (steps - 1)) * (1 + steps) / (4 * max(1, shape[-1]) ** 0.5)

    return Array(name, tuple(shape), dtype, fill=fill, pack=pack)


def _gemm_int4(draw: Draw) -> Call:
    leading, n, k = _product_sizes(draw)
    dtype = draw.dtype(options=_HALVES)
    is_gemm = draw.flag("gemm")
    operands = draw.array("a", [*leading, k], dtype), _int4("b", [n, k], dtype, transposes=is_gemm)
    options = {"activation": _activation(draw), "kernel": _kernel(draw, "gemm_int4")}
    if is_gemm:
        return Call(gemm, operands, options | _epilogue(draw, [*leading, n], dtype, n))
    return Call(linear, operands, options | {"bias": _linear_bias(draw, [*leading, n], dtype)})


def _gemm_sparse(draw: Draw) -> Call:
    leading, n, k = _product_sizes(draw)
    dtype = draw.dtype(options=_HALVES)
    weight = Array("b", (n, k), dtype, fill=_summed_over(k), pack=functools.partial(sparsify, prune=True))
    options = {"bias": _linear_bias(draw, [*leading, n], dtype), "activation": _activation(draw)}
    return Call(
        linear, (draw.array("a", [*leading, k], dtype), weight), options | {"kernel": _kernel(draw, "gemm_sparse")}
    )


def _quantize(draw: Draw) -> Call:
    shape = _shape(draw, (0, 1, 2, 2, 2, 3))
    granularity = draw.pick("granularity", [x for x, rank in GRANULARITIES.items() if rank <= len(shape)])
    fill = _times(draw.scalar("magnitude", [1, 1, 1e-3, 300, 0]))
    x = draw.array("x", shape, draw.dtype(), needs_gradient=False, fill=fill)
    given = draw.pick("given", [None, None, None, "number", "tensor"])
    scale: Any = draw.scalar("scale", [0.003, 0.02, 1.0]) if given == "number" else None
    if given == "tensor":
        scales = scale_shape(shape, granularity)
        scale = draw.array("scale", scales, torch.float32, needs_gradient=False, fill=lambda x: x.exp() / 64)
    return Call(quantize, (x, draw.dtype("format", list(FORMATS)), granularity), {"scale": scale})


def _dequantize(draw: Draw) -> Call:
    packed = _quantized(draw, "a", _shape(draw, (1, 2, 2, 3)), draw.dtype(), list(FORMATS), transposes=False)
    return Call(Quantized.dequantize, (packed, draw.dtype("result", [None, *FLOATS])), {})


def _quantize_int4(draw: Draw) -> Call:
    fill = _times(draw.scalar("magnitude", [1, 1, 1e-3, 300, 0]))
    x = draw.array("x", _shape(draw, (2,)), draw.dtype(), needs_gradient=False, fill=fill)
    return Call(quantize, (x, "int4", "group"), {})


def _dequantize_int4(draw: Draw) -> Call:
    packed = _int4("a", _shape(draw, (2,)), draw.dtype())
    return Call(Quantized.dequantize, (packed, draw.dtype("result", [None, *FLOATS])), {})


def _heads(draw: Draw) -> tuple[int, int, int]:
    """The batch, the heads, and the heads of the keys. The reference takes one head at a time, so they are few."""
    group = draw.pick("group", [1, 1, 1, 2, 4] if draw.trial.scale != "small" else [1, 2])
    batch = draw.size("batch", 4 if draw.trial.scale == "huge" else 2)
    (kv_heads,) = draw.sizes(4 // group, 1, heads=32 // group)
    return batch, kv_heads * group, kv_heads


def _widths(draw: Draw) -> tuple[int, int]:
    d = draw.pick("d", _HEAD_WIDTHS)
    return d, draw.pick("dv", _HEAD_WIDTHS) if draw.flag("dv differs", 8) else d


def _scoring(draw: Draw, op: str, heads: int) -> dict[str, Any]:
    options: dict[str, Any] = {"is_causal": draw.flag("is_causal"), "return_lse": draw.flag("return_lse", 4)}
    options["scale"] = draw.scalar("scale", [None, 0.02, 0.05, 0.11, 0.2])
    if draw.flag("scale is odd", 12):
        options["scale"] = draw.scalar("odd scale", [0.0, -0.1])
    sides = draw.pick("window", [()] * 9 + [("left",), ("right",), ("left", "right")])
    if sides:
        reaches = {side: draw.scalar(side, [2, 7, 35, 100, 300]) for side in sides}
        options["window"] = (reaches.get("left"), reaches.get("right"))
    if draw.flag("caps", 5):
        options["softcap"] = draw.scalar("softcap", [2.0, 5.0, 30.0])
    if op != "attention_decode" and draw.flag("dropout", 6):
        options["dropout_p"] = draw.scalar("dropout_p", [0.1, 0.5])
    if draw.flag("sinks", 4):
        trains = draw.trains and op != "attention_decode"
        options["sinks"] = draw.array(
            "sinks", [heads], draw.dtype("sinks dtype"), needs_gradient=trains, fill=_times(3)
        )
    return options | {"kernel": _kernel(draw, op)}


def _in_blocks(x: Tensor) -> Tensor:
    """Far below zero in some large blocks and far above in others, so that a mask has empty and full ones."""
    rows, cols = (torch.arange(size, device=x.device) for size in x.shape[-2:])
    return x + 100 * ((rows[:, None] // 200 + cols // 150) % 3 - 1)


def _mask(draw: Draw, scores: list[int], dtype: Any) -> Array | None:
    kind = draw.pick("mask", [None, None, None, "boolean", "boolean", "added"])
    if kind is None:
        return None
    batch, _, queries, keys = scores
    shapes = {"shared": [queries, keys], "keys": [batch, 1, 1, keys], "sample": [batch, 1, queries, keys]}
    shape = shapes.get(draw.pick("mask shape", ["shared", *shapes, "whole"]), scores)
    spread = _in_blocks if draw.scalar("mask has blocks", [False, True]) else _times(1)
    if kind == "boolean":
        return draw.array("mask", shape, torch.bool, fill=lambda x: spread(x) > -0.5)
    trains = draw.trains and draw.flag("mask trains")
    hidden = torch.finfo(dtype).min if draw.scalar("mask is finite", [False, True]) else -math.inf
    return draw.array("mask", shape, dtype, needs_gradient=trains, fill=lambda x: x.masked_fill(spread(x) < -1, hidden))


def _attention(draw: Draw) -> Call:
    batch, heads, kv_heads = _heads(draw)
    queries, keys = draw.sizes(_ELEMENTS, queries=4096, keys=4096)
    if draw.flag("square"):
        queries = keys = draw.size("length", 4096 if draw.trial.scale == "huge" else 2048)
    d, dv = _widths(draw)
    dtype = draw.dtype()
    shapes = {"q": [batch, heads, queries, d], "k": [batch, kv_heads, keys, d], "v": [batch, kv_heads, keys, dv]}
    options = _scoring(draw, "attention", heads) | {"enable_gqa": heads != kv_heads}
    if not draw.trains and draw.flag("no batch", 4):
        shapes = {name: shape[1:] for name, shape in shapes.items()}
    else:
        options["attn_mask"] = _mask(draw, [batch, heads, queries, keys], dtype)
        if draw.flag("key_range", 5):
            ranges = _listed([_cuts(draw, keys, 2) for _ in range(batch)])
            options["key_range"] = draw.array("key_range", [batch, 2], draw.index_dtype(), fill=ranges)
    tensors = [draw.array(name, shape, dtype, "dense", "heads inside") for name, shape in shapes.items()]
    return Call(attention, tuple(tensors), options)


def _attention_varlen(draw: Draw) -> Call:
    batch, heads, kv_heads = _heads(draw)
    batch += draw.pick("more sequences", [0, 1, 2])
    d, dv = _widths(draw)
    dtype = draw.dtype()
    queries = draw.size("queries", 2048)
    is_square = draw.flag("square")
    keys = queries if is_square else draw.size("keys", 2048)
    starts = [draw.data.choice([0, 0, 0, 3]), *_cuts(draw, queries, batch)]
    q_ends = sorted(min(one, queries) for one in starts)
    k_ends = q_ends if is_square else [0, *_cuts(draw, keys, batch)]
    shapes = {"q": [queries, heads, d], "k": [keys, kv_heads, d], "v": [keys, kv_heads, dv]}
    tensors = [draw.array(name, shape, dtype) for name, shape in shapes.items()]
    for name, ends in (("q_offsets", q_ends), ("k_offsets", k_ends)):
        tensors.append(draw.array(name, [batch + 1], draw.index_dtype(), fill=_listed(ends)))
    return Call(attention_varlen, (*tensors, queries, keys), _scoring(draw, "attention_varlen", heads))


def _attention_decode(draw: Draw) -> Call:
    batch, heads, kv_heads = _heads(draw)
    d, dv = _widths(draw)
    dtype = draw.dtype()
    options = _scoring(draw, "attention_decode", heads)
    keys = draw.size("keys", 4096)
    lengths = [
        _cuts(draw, keys, 1)[0] if draw.data.random() < 0.3 else draw.data.randint(0, keys) for _ in range(batch)
    ]
    page = draw.pick("page", [None] * 4 + [1, 16, 24, 256])
    cache, used = [batch, kv_heads, keys], lengths  # `used` counts the keys in each entry of the cache
    if page is not None:
        width = ceil_div(keys, page)
        table = draw.data.sample(range(batch * width), batch * width)
        cache, used = [len(table), kv_heads, page], [0] * len(table)
        for slot, number in enumerate(table):
            used[number] = lengths[slot // width] - slot % width * page
        options["page_table"] = draw.array("page_table", [batch, width], draw.index_dtype(), fill=_listed(table))

    def spoil_unused(x: Tensor) -> Tensor:
        ends = torch.tensor(used, dtype=torch.int64, device=x.device)[:, None, None, None]
        return x.masked_fill(torch.arange(x.shape[2], device=x.device)[:, None] >= ends, math.nan)

    queries = draw.pick("queries", [1, 1, 1, 2, 5, 16])
    tensors = [draw.array("q", [batch, heads, queries, d], dtype, needs_gradient=False)]
    layout = draw.layout("cache", ["dense", "heads inside"], [x for x in LAYOUTS if x != "expanded"])
    tensors += [Array(name, (*cache, n), dtype, layout, fill=spoil_unused) for name, n in (("k", d), ("v", dv))]
    tensors.append(draw.array("lengths", [batch], draw.index_dtype(), fill=_listed(lengths)))
    return Call(attention_decode, tuple(tensors), options)


def _conv2d(draw: Draw) -> Call:
    dtype = draw.dtype()
    kind = draw.pick("kind", ["plain"] * 4 + ["stem", "grouped", "depthwise"])
    channels, filters = draw.sizes(2**16, 1, channels=256, filters=256)
    groups = 1
    if kind == "stem":
        channels = 3
    elif kind == "grouped":
        groups = draw.pick("groups", [2, 3, 4])
        channels, filters = (groups * ceil_div(size, groups) for size in (channels, filters))
    elif kind == "depthwise":
        groups = channels
        filters = channels * draw.pick("multiplier", [1, 1, 2])
    taps = draw.pick("taps", [(1, 1), (1, 1), (3, 3), (3, 3), (3, 3), (5, 5), (7, 7), (2, 4), (1, 3)])
    stride = draw.pick("stride", [1, 1, 1, 2, 2, 3, (2, 1)])
    dilation = draw.pick("dilation", [(1, 1)] * 5 + [(2, 2), (1, 3)])
    padding = draw.pick("padding", ["half", "half", 0, 1, (2, 0), "valid", *(["same"] if stride == 1 else [])])
    reach = [(size - 1) * step + 1 for size, step in zip(taps, dilation, strict=True)]
    padding = (reach[0] // 2, reach[1] // 2) if padding == "half" else padding
    image = draw.sizes(2**11, 1, height=128, width=128)
    if padding != "same":
        image = [max(pair) for pair in zip(image, reach, strict=True)]
    layout = draw.pick("format", ["dense", "channels last", "channels last"], "stride")
    x = draw.array("x", [draw.size("batch", 2 if draw.trial.scale == "small" else 8), channels, *image], dtype, layout)
    shape = [filters, channels // groups, *taps]
    weight = draw.array("weight", shape, dtype, layout, fill=_summed_over(math.prod(shape[1:])))
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    options["bias"] = draw.array("bias", [filters], dtype) if draw.flag("bias") else None
    options["precision"] = draw.pick("precision", [None, *PRECISIONS]) if dtype == torch.float32 else None
    return Call(conv2d, (x, weight), options | {"activation": _activation(draw), "kernel": _kernel(draw, "conv2d")})


def _grouped_gemm(draw: Draw) -> Call:
    groups, n, k = draw.sizes(_ELEMENTS, groups=12, n=2048, k=2048)
    count = draw.size("rows", 2048)
    dtype = draw.dtype()
    a = draw.array("a", [count, k], dtype)
    b = draw.array("b", [groups, k, n], dtype, "dense", "transposed", fill=_summed_over(k))
    offsets = draw.array("offsets", [groups], draw.index_dtype(), fill=_listed(_cuts(draw, count, groups)))
    return Call(grouped_gemm, (a, b, offsets), {"kernel": _kernel(draw, "grouped_gemm")})


def _moe(draw: Draw) -> Call:
    count, hidden, inner = draw.sizes(_ELEMENTS // 2, 1, experts=8, hidden=2048, inner=1024)
    tokens = [draw.size("tokens", 1024)]
    if draw.flag("batched", 4):
        tokens = [1, *tokens]
    choices = [*tokens, draw.pick("top", [1, 2, 2, 3, 4])]
    dtype = draw.dtype()
    absent = draw.scalar("absent experts", [0, 0, 1])
    tensors = (
        draw.array("x", [*tokens, hidden], dtype),
        draw.array("weights", choices, draw.dtype_beside("weights", dtype), fill=torch.sigmoid),
        draw.array("experts", choices, draw.index_dtype(), fill=lambda x: _below(count + 2 * absent)(x) - absent),
        draw.array("gate_up", [count, 2 * inner, hidden], dtype, fill=_summed_over(hidden)),
        draw.array("down", [count, hidden, inner], dtype, fill=_summed_over(inner)),
    )
    return Call(moe, tensors, {"kernel": _kernel(draw, "moe")})


def _route(draw: Draw) -> Call:
    experts = draw.size("experts", 256, 1)
    logits = draw.array("x", [draw.size("tokens", 4096), experts], draw.dtype())
    return Call(route, (logits, min(experts, draw.pick("k", [1, 2, 3, 8]))), {"renormalize": draw.flag("renormalize")})


def _dim(draw: Draw, shape: list[int]) -> int:
    return draw.pick("dim", [-1] * 6 + list(range(len(shape))))


def _softmax(draw: Draw) -> Call:
    op = draw.trial.op
    shape = _shape(draw, (0, 1, 2, 2, 2, 2, 3, 4))
    fills = {"plain": _times(3), "high": _times(1, 100), "masked": lambda x: x.masked_fill(x < 0, -math.inf)}
    x = draw.array("x", shape, draw.dtype(), fill=fills[draw.scalar("values", list(fills))])
    options = {"dtype": draw.dtype_beside("result", None), "kernel": _kernel(draw, op)}
    return Call(getattr(rows, op), (x, _dim(draw, shape)), options)


def _norm(draw: Draw) -> Call:
    op = draw.trial.op
    shape = _shape(draw, (1, 2, 2, 2, 3, 4))
    dtype = draw.dtype()
    x = draw.array("x", shape, dtype, fill=_times(1, draw.scalar("mean", [0, 1, 30])))
    row = shape[-1 if op == "add_rms_norm" else -draw.pick("dims", [1, 1, 1, 2]) :]
    options: dict[str, Any] = {"eps": draw.scalar("eps", [1e-6, 1e-5, 0.5, 1e-3 if op == "layer_norm" else None])}
    for name in ("weight", "bias") if op == "layer_norm" else ("weight",):
        options[name] = None if draw.flag(f"no {name}", 4) else draw.array(name, row, draw.dtype_beside(name, dtype))
    second = draw.array("residual", shape, draw.dtype_beside("residual", dtype)) if op == "add_rms_norm" else tuple(row)
    return Call(getattr(rows, op), (x, second), options | {"kernel": _kernel(draw, op)})


def _elementwise(draw: Draw) -> Call:
    op = draw.trial.op
    shape = _shape(draw, (2, 2, 3, 4) if op == "transpose" else (0, 1, 2, 2, 2, 3, 4))
    dtype = draw.dtype()
    options: dict[str, Any] = {}
    if op in ("relu", "silu") and not draw.trains:
        options["inplace"] = draw.flag("inplace")
    fill = _times(draw.scalar("magnitude", [1, 3, 30]))
    operands: list[Any] = [draw.array("x", shape, dtype, fill=fill, written=options.get("inplace", False))]
    if op == "gelu":
        options["approximate"] = draw.pick("approximate", ["none", "tanh"])
    elif op == "swiglu":
        operands.append(draw.array("y", shape, dtype))
    elif op == "add":
        options["alpha"] = draw.scalar("alpha", (1, *_FACTORS))
        if draw.flag("adds a number", 5):
            operands.append(draw.scalar("number", (3, *_FACTORS)))
        else:
            operands.append(draw.array("y", _broadcast(draw, "y", shape), draw.dtype_beside("y", dtype)))
    return Call(getattr(elementwise, op), tuple(operands), options)


def _rope(draw: Draw) -> Call:
    batch, heads, length = draw.sizes(2**14, batch=4, heads=32, length=4096)
    d = draw.pick("d", _HEAD_WIDTHS)
    dtype = draw.dtype()
    samples = {"none": [], "one": [1], "each": [batch]}[draw.pick("tables", ["none", "one", "each"])]
    shape = [*samples, length, d // draw.pick("rotated part", [2, 2, 4, 8]) * 2]
    table_dtype = draw.dtype_beside("tables", dtype)
    tables = [draw.array(name, shape, table_dtype, needs_gradient=False, fill=torch.sin) for name in ("cos", "sin")]
    x = draw.array("x", [batch, heads, length, d], dtype, "dense", "heads inside")
    return Call(rope, (x, *tables), {"interleaved": draw.flag("interleaved")})


def _topk(draw: Draw) -> Call:
    shape = _shape(draw, (0, 1, 2, 2, 2, 2, 3))
    dim = _dim(draw, shape)
    fills = {"plain": None, "ties": torch.round, "masked": lambda x: x.masked_fill(x < 1, -math.inf)}
    x = draw.array("x", shape, draw.dtype(), fill=fills[draw.scalar("values", list(fills))])
    k = min(shape[dim], draw.size("k", draw.pick("most k", [8, 64, 64, 2048]))) if shape else 1
    return Call(topk, (x, k, dim), {"largest": not draw.flag("smallest", 3), "sorted": not draw.flag("unsorted", 4)})


def _labels(draw: Draw, shape: list[int], classes: int) -> tuple[Array, dict[str, Any]]:
    """The target, of which about a sixth is ignored, and the options of both losses."""
    ignored = draw.pick("ignore_index", [-100, -100, -1, 0])
    target = draw.array("target", shape, torch.int64, fill=lambda x: _below(classes)(x).masked_fill(x > 1, ignored))
    smoothing = draw.scalar("label_smoothing", [0.1, 0.3, 1.0]) if draw.flag("smooths", 3) else 0.0
    reduction = draw.pick("reduction", ["mean", "sum", "none"])
    return target, {"ignore_index": ignored, "reduction": reduction, "label_smoothing": smoothing}


def _cross_entropy(draw: Draw) -> Call:
    count, classes, width = draw.sizes(_ELEMENTS, rows=4096, classes=131072, width=8)
    classes = max(1, classes)
    labels = [count, width][: draw.pick("label dims", [0, 1, 1, 1, 1, 2])]
    dtype = draw.dtype()
    x = draw.array("x", [*labels[:1], classes, *labels[1:]], dtype, fill=_times(3, draw.scalar("mean", [0, 100])))
    target, options = _labels(draw, labels, classes)
    if draw.flag("probabilities", 4):
        target = draw.array("target", x.shape, dtype, fill=lambda x: x.softmax(class_dim(x)))
        del options["ignore_index"]
    if draw.flag("weighs", 3):
        options["weight"] = draw.array("weight", [classes], dtype, needs_gradient=False, fill=lambda x: x.abs() + 0.5)
    return Call(cross_entropy, (x, target), options)


def _linear_cross_entropy(draw: Draw) -> Call:
    batch, tokens, classes = draw.sizes(_ELEMENTS, batch=2, tokens=2048, classes=8192)
    classes = max(1, classes)
    hidden = draw.size("hidden", 1024)
    labels = [batch, tokens][2 - draw.pick("label dims", [0, 1, 1, 1, 2, 2]) :]
    dtype = draw.dtype()
    x = draw.array("x", [*labels, hidden], dtype)
    weight = draw.array("weight", [classes, hidden], dtype, fill=_summed_over(hidden))
    target, options = _labels(draw, labels, classes)
    return Call(linear_cross_entropy, (x, weight, target), options)


class Family(NamedTuple):
    draw: Callable[[Draw], Call]
    period: int  # steps from one change that needs a compile to the next: longer where compiles are
    share: int = 1  # of the series in a run


FAMILIES = {
    "attention": Family(_attention, 24, 3),
    "gemm": Family(_gemm, 24, 2),
    "conv2d": Family(_conv2d, 24, 2),
    "linear": Family(_linear, 24),
    "gemm_quantized": Family(_gemm_quantized, 24, 2),
    "gemm_int4": Family(_gemm_int4, 24),
    "gemm_sparse": Family(_gemm_sparse, 24),
    "attention_varlen": Family(_attention_varlen, 24),
    "attention_decode": Family(_attention_decode, 24),
    "grouped_gemm": Family(_grouped_gemm, 24),
    "moe": Family(_moe, 36),
    "linear_cross_entropy": Family(_linear_cross_entropy, 36),
    "cross_entropy": Family(_cross_entropy, 12),
    "topk": Family(_topk, 24),
    "route": Family(_route, 24),
    "quantize": Family(_quantize, 8),
    "dequantize": Family(_dequantize, 8),
    "quantize_int4": Family(_quantize_int4, 4),
    "dequantize_int4": Family(_dequantize_int4, 4),
    "rope": Family(_rope, 8),
    **dict.fromkeys(("softmax", "log_softmax"), Family(_softmax, 12)),
    **dict.fromkeys(("layer_norm", "rms_norm", "add_rms_norm"), Family(_norm, 12)),
    **dict.fromkeys(("add", "relu", "sigmoid", "gelu", "silu", "swiglu", "transpose"), Family(_elementwise, 6)),
}


class Drawn(NamedTuple):
    call: Call
    draw: Draw
    grad_layout: str  # of the gradients that the backward pass is given; "constant" is as that of a sum
    grad_count: int  # how many of the outputs get one, at most

    def grads(self, outputs: tuple[Any, ...]) -> list[Array]:
        floats = [x for x in outputs[: self.grad_count] if x.is_floating_point()]
        return [Array(f"grad {i}", tuple(x.shape), x.dtype, self.grad_layout) for i, x in enumerate(floats)]


@functools.lru_cache(maxsize=1024)
def drawn(trial: Trial) -> Drawn:
    """The call that a trial names."""
    family = FAMILIES[trial.op]
    draw = Draw(trial, {}, None)
    if trial.step:
        earlier = drawn(trial._replace(step=trial.step - 1)).draw.choices
        source = random.Random(f"{trial} change")
        may_compile = trial.step % family.period == family.period // 2
        kind = source.choice((*COSTLY_KINDS, "flag") if may_compile else (*CHEAP_KINDS, "data"))
        names = [name for name, choice in earlier.items() if choice.kind == kind]
        draw = Draw(trial, earlier, source.choice(names) if names else None)
    call = family.draw(draw)
    if not draw.trains:
        return Drawn(call, draw, "dense", 0)
    layout = draw.layout("grad", ["dense", "dense", "dense", "constant"])
    return Drawn(call, draw, layout, 1 if draw.flag("one gradient", 3) else 2)
