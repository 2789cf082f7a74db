"""The docs' charts and diagrams, as SVG."""

import io
import itertools
from statistics import geometric_mean

import matplotlib as mpl
import numpy as np
from doc_lessons import ceilings, problems_of, profiles_of, rate, short
from doc_tables import ours
from matplotlib.figure import Figure

mpl.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "docs", "font.size": 9, "axes.titlesize": 10})
BLUE, ORANGE, GREEN, GREY = "#4c78a8", "#f58518", "#54a24b", "#9d9d9d"
PASTELS = mpl.colormaps["Set3"].colors


def panels(rows, cols, width, height, **options):
    figure = Figure(figsize=(width, height), layout="constrained")
    return figure, figure.subplots(rows, cols, squeeze=False, **options).ravel()


SUITES = {
    "gemm-square": "GEMM, square, 16 bits",
    "gemm-ragged": "GEMM, unaligned",
    "gemm-pitch": "GEMM, pitch of 16 bytes",
    "gemm-split": "float32 on tensor cores",
    "gemm-fp8": "fp8 GEMM",
    "gemm-weight-only": "8-bit weights, few tokens",
    "gemm-sparse": "2:4 sparse",
    "attention-forward": "attention",
    "attention-backward": "attention, backward",
    "conv-nhwc": "convolution, dense",
    "conv-others": "convolution, other kinds",
    "moe": "mixture of experts",
    "rows-forward": "softmax and norms",
    "topk": "top-k",
    "model-train": "Llama, training",
    "model-decode": "Llama, decoding",
}
PEERS = {"cublas": "cuBLAS", "cudnn": "cuDNN", "cusparselt": "cuSPARSELt", "torch": "PyTorch", "copy": "a copy"}


def suites():
    figure, (plot,) = panels(1, 1, 7, 0.24 * len(SUITES) + 0.7)
    for row, suite in enumerate(SUITES):
        ratios = [one.ratio for one in ours(suite)]
        mean = geometric_mean(ratios)
        plot.plot([min(ratios), max(ratios)], [row, row], color=GREY)
        plot.plot(mean, row, "o", color=BLUE if round(mean, 2) >= 1 else ORANGE)
        plot.annotate(f"{mean:.2f}", (1.01, row), xycoords=("axes fraction", "data"), va="center")
    plot.axvline(1, color="black", linewidth=0.6)
    plot.set_xscale("log", base=2)
    plot.set_xticks(ticks := [0.25, 0.5, 1, 2, 4, 8], [f"{tick:g}x" for tick in ticks])
    plot.set_yticks(range(len(SUITES)), [f"{name}, vs {PEERS[ours(suite)[0].peer]}" for suite, name in SUITES.items()])
    plot.set_xlabel("speed-up on an H100: geometric mean, and worst to best")
    plot.invert_yaxis()
    plot.spines[["top", "right"]].set_visible(False)
    return figure


def ladder(suite, *ops):
    groups = problems_of(suite, *ops)
    sizes = [len(group) for group in groups]
    figure, axes = panels(len(groups), 1, 7, 0.24 * sum(sizes) + 0.6 * len(groups), height_ratios=sizes)
    for plot, records in zip(axes, groups, strict=True):
        colours = [BLUE if "/" in one.kernel else GREY if one.kernel == one.peer else ORANGE for one in records]
        bars = plot.barh([short(one.kernel) for one in records], [rate(one)[0] for one in records], color=colours)
        plot.bar_label(bars, [f"{one.ratio:.0%}" for one in records], padding=3)
        plot.set_title(f"{records[0].op} {records[0].label}: {rate(records[0])[1]}", loc="left")
        plot.invert_yaxis()
        plot.margins(x=0.08)
        plot.spines[["top", "right"]].set_visible(False)
    return figure


def roofline():
    figure, (plot,) = panels(1, 1, 7, 4.2)
    bandwidth, *peaks = ceilings()
    x = np.geomspace(0.05, 3000, 200)
    for peak, name in zip(peaks, ("CUDA cores", "tensor cores"), strict=True):
        plot.loglog(x, np.minimum(peak, x * bandwidth / 1e3), color=GREY)
        plot.annotate(name, (x[-1], peak), (0, 4), textcoords="offset points", ha="right")
    labelled = {
        ("lessons-memory", BLUE): ("add float4", "softmax shuffles", "softmax online"),
        ("lessons-fp32", ORANGE): ("gemm naive", "gemm coalesced", "gemm tile_1d", "gemm double_buffer"),
        ("lessons-mma", GREEN): ("gemm wmma", "gemm pipeline"),
        ("lessons-hopper", GREEN): ("gemm persistent",),
    }
    for (suite, colour), names in labelled.items():
        records = {(one.op, one.label, one.kernel): one for group in problems_of(suite) for one in group}
        for profile in profiles_of(suite):
            record = records[profile["op"], profile["label"], profile["kernel"]]
            if (name := f"{record.op} {short(record.kernel)}") in names:
                point = (record.tflops * record.median_us * 1e6 / profile["memory bytes"], record.tflops)
                plot.plot(*point, "o", color=colour)
                plot.annotate(name.removeprefix("gemm "), point, (6, -8), textcoords="offset points")
    plot.set(ylim=(0.1, 2000), xlabel="FLOPs for each byte that went to or from memory", ylabel="TFLOPS")
    return figure


def grids(width, height, **titled):
    """Each is (colours, labels): arrays of one shape, where a colour of -1 is blank."""
    figure, axes = panels(1, len(titled), width, height)
    for plot, (title, (colours, labels)) in zip(axes, titled.items(), strict=True):
        for (row, col), colour in np.ndenumerate(colours):
            fill = "white" if colour < 0 else PASTELS[colour % len(PASTELS)]
            plot.add_patch(mpl.patches.Rectangle((col, row), 1, 1, facecolor=fill, edgecolor=GREY, linewidth=0.5))
            plot.text(col + 0.5, row + 0.55, labels[row, col], ha="center", va="center", fontsize=7)
        plot.set(title=title, xlim=(-0.1, colours.shape[1] + 0.1), ylim=(colours.shape[0] + 0.1, -0.1), aspect="equal")
        plot.axis("off")
    return figure


def sectors():
    row, col = np.indices((8, 16))

    def reads(lane, taken):
        return np.where(taken, 4, -1), np.where(taken, lane.astype(str), "")

    down, along = reads(row, col == 0), reads(col, (row == 0) & (col < 8))
    down[0][(col > 0) & (col < 8)] = 3
    return grids(
        7, 2.1, **{"8 lanes down a column: 8 sectors (red is waste)": down, "8 lanes along a row: 1 sector": along}
    )


def outer_product():
    row, col = np.indices((9, 9))

    def tile(height, width):
        of_a, of_b = (col == 0) & (row > 0) & (row <= height), (row == 0) & (col > 0) & (col <= width)
        sums = (row > 0) & (row <= height) & (col > 0) & (col <= width)
        return np.select([of_a, of_b, sums], [5, 4, 6], -1), np.select([of_a, of_b, sums], ["a", "b", "+"], "")

    titles = {"2 loads, 1 product": (1, 1), "9 loads, 8 products": (8, 1), "16 loads, 64 products": (8, 8)}
    return grids(7, 2.5, **{title: tile(*shape) for title, shape in titles.items()})


def banks():
    row, col = np.indices((8, 8))
    layouts = {"plain": col, "padded": (row + col) % 8, "swizzled": row ^ col}
    return grids(7, 2.6, **{title: (bank, bank) for title, bank in layouts.items()})


def tile_order():
    row, col = np.indices((8, 8))
    orders = {"by rows: 2 + 8 strips": 8 * row + col, "in bands of 4: 4 + 4 strips": row // 4 * 32 + 4 * col + row % 4}
    return grids(5, 2.7, **{title: (np.where(order < 16, 4, -1), order) for title, order in orders.items()})


def timelines(height, **titled):
    """Each maps a lane's name to its spans, as (start, length, label, colour)."""
    figure, axes = panels(len(titled), 1, 7, height, sharex=True, height_ratios=[len(one) for one in titled.values()])
    for plot, (title, lanes) in zip(axes, titled.items(), strict=True):
        for name, spans in lanes.items():
            starts, lengths, labels, colours = zip(*spans, strict=True)
            bars = plot.barh(name, lengths, left=starts, color=[PASTELS[i] for i in colours], edgecolor=GREY)
            plot.bar_label(bars, labels, label_type="center", fontsize=8)
        plot.set_title(title, loc="left")
        plot.invert_yaxis()
        plot.tick_params(left=False, bottom=False, labelbottom=False)
        plot.spines[:].set_visible(False)
    return figure


def buffering():
    def lanes(period):
        return {
            "load": [(period * i, 2, f"tile {i}", 4) for i in range(3)],
            "multiply": [(period * i + 2, 3, f"tile {i}", 6) for i in range(3)],
        }

    return timelines(2, **{"one buffer": lanes(5), "two buffers": lanes(3)})


def pingpong():
    def work(start, length):
        return [(start, length, "multiply", 6), (start + length, 1, "write", 5)]

    together = {f"consumer {i}": [span for tile in range(3) for span in work(4 * tile, 3)] for i in range(2)}
    apart = {f"consumer {i}": [span for tile in range(3) for span in work(3 * tile + 1.5 * i, 1.5)] for i in range(2)}
    return timelines(2, **{"sharing each tile": together, "ping-pong": apart})


def stream_k():
    def run_of(block):
        cuts = sorted({5 * block, 5 * block + 5, 4 * (block + 1)})
        return [(low - cuts[0], high - low, f"tile {low // 4}", low // 4) for low, high in itertools.pairwise(cuts)]

    whole = {f"SM {i}": [(4 * (tile // 4), 4, f"tile {tile}", tile) for tile in range(i, 5, 4)] for i in range(4)}
    return timelines(2.8, **{"whole tiles": whole, "stream-K": {f"SM {i}": run_of(i) for i in range(4)}})


def everything():
    """The text of each, by its file's name."""
    figures = {
        "ladder-cuda-cores": ladder("lessons-fp32"),
        "ladder-tensor-cores": ladder("lessons-mma"),
        "ladder-hopper": ladder("lessons-hopper"),
        "ladder-memory": ladder("lessons-memory", "add", "gelu", "transpose"),
        "ladder-reductions": ladder("lessons-memory", "softmax", "layer_norm", "rms_norm"),
        "ladder-attention": ladder("lessons-attention"),
    }
    for draw in (suites, roofline, sectors, outer_product, banks, tile_order, buffering, pingpong, stream_k):
        figures[draw.__name__.replace("_", "-")] = draw()
    texts = {}
    for name, figure in figures.items():
        figure.savefig(
            text := io.StringIO(), format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"])
        )
        texts[f"{name}.svg"] = text.getvalue()
    return texts
