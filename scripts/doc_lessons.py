"""The tables of the lessons' pages."""

import functools
import itertools
import json
from pathlib import Path

from doc_tables import RESULTS, table

from warpsmith.lab.profiling import ncu
from warpsmith.lab.results import records as results
from warpsmith.learn import catalogue
from warpsmith.runtime import registry
from warpsmith.runtime.device import CPU
from warpsmith.runtime.emulator import traffic


@functools.cache
def stored(name):
    return json.loads((RESULTS / f"{name}.json").read_text())


def problems_of(suite, *ops):
    """The timed records of each problem."""
    _, records = results.load(RESULTS / f"{suite}.json")
    timed = [one for one in records if one.median_us and (not ops or one.op in ops)]
    return [list(group) for _, group in itertools.groupby(timed, key=lambda one: (one.op, one.label))]


def rate(record):
    """The figure and its unit."""
    return (record.gbps, "GB/s") if record.peer == "copy" else (record.tflops, "TFLOPS")


def short(kernel):
    return kernel.removeprefix("lesson/")


def ladder(suite, *ops):
    def one_table(records):
        rows = (
            [
                f"`{short(one.kernel)}`" if one.kernel.startswith("lesson/") else one.kernel,
                f"{one.median_us:,.0f}",
                f"{rate(one)[0]:,.{int(rate(one)[0] < 100)}f}",
                f"{gain:.2f}x" if gain else "",
                f"{one.ratio:.0%}",
            ]
            for one, gain in zip(records, results.gains(records), strict=True)
        )
        first = records[0]
        return table(f"{first.op} {first.label}|µs:|{rate(first)[1]}:|gain:|share of {first.peer}:", rows)

    return "\n\n".join(map(one_table, problems_of(suite, *ops)))


def profiles_of(suite, *ops):
    chosen = {(one.op, one.label, one.kernel) for group in problems_of(suite, *ops) for one in group}
    return [one for one in stored("profiles")["units"] if (one["op"], one["label"], one["kernel"]) in chosen]


def busy(suite, *ops):
    """How busy each lesson keeps each unit. A unit that none of them uses is left out."""
    profiles = profiles_of(suite, *ops)
    units = [unit for unit in ncu.UTILISATION if any(one[unit] >= 1 for one in profiles)]
    named = len({one["op"] for one in profiles}) > 1
    rows = (
        [
            f"{one['op']} " * named + f"`{short(one['kernel'])}`",
            *(f"{one[unit]:.0f}" for unit in units),
            f"{one['memory bytes'] / 1e6:,.0f}",
        ]
        for one in profiles
    )
    return table("|".join(["% of peak", *(f"{unit}:" for unit in units), "MB moved:"]), rows)


def emulated(op, kernel):
    """The emulator's requests and transactions of each kind, on the problem that the hardware's are of."""
    spec = registry.find_spec(op)
    with traffic.counting() as counted:
        spec.make(spec.case((256,), "fp32"), CPU.place).using(kernel).run()
    return {kind: list(traffic.total(counted, kind)[2:4]) for kind in traffic.KINDS}


def counts():
    def cell(ours, theirs):
        return f"{ours:,}" if ours == theirs else f"{ours:,} / **{theirs:,}**"

    rows = [
        [f"{one['op']} `{short(one['kernel'])}`", kind, *map(cell, ours, one["hardware"][kind])]
        for one in stored("profiles")["counts"]
        for kind, ours in emulated(one["op"], one["kernel"]).items()
        if ours[0]
    ]
    return table("lesson|access|requests:|sectors or turns:", rows)


def exercises():
    """Its links hold from docs/learn/ and from docs/zh/."""
    rows = (
        [
            one.number,
            f"`{one.name}`",
            one.title,
            f"[{Path(one.page).stem}](../{one.page.removeprefix('docs/')})",
        ]
        for one in catalogue.exercises()
    )
    return table("number:|name|title|read", rows)


def strided_reads():
    rows = (
        [one["stride"], min(32, 4 * one["stride"]), f"{4e-3 * one['count'] / one['median_us']:,.0f}"]
        for one in stored("experiments")["strided_read"]
    )
    return table("stride in floats:|sectors a request:|useful GB/s:", rows)


def bank_strides():
    runs = stored("experiments")["bank_stride"]
    return table(
        "|".join(["stride in words", *(f"{one['stride']}:" for one in runs)]),
        [["time, over that of stride 1", *(f"{one['median_us'] / runs[1]['median_us']:.1f}" for one in runs)]],
    )


def occupancies():
    runs = stored("experiments")["occupancy"]
    rows = (
        [4 * floats, *(f"{8e-3 * one['count'] / one['median_us']:,.0f}" for one in group)]
        for floats, group in itertools.groupby(runs, key=lambda one: one["floats"])
    )
    warps = dict.fromkeys(f"{one['warps']} warps:" for one in runs)
    return table("|".join(["bytes in flight a thread:", *warps]), rows)


def ceilings():
    """The measured bandwidth in GB/s, and the rates of the CUDA cores and the tensor cores in TFLOPS."""
    peers = (problems_of(suite)[0][-1] for suite in ("lessons-memory", "lessons-fp32", "lessons-hopper"))
    return [rate(one)[0] for one in peers]


def roofs():
    bandwidth, *rates = ceilings()
    rows = [
        [name, f"{peak:.0f} TFLOPS", f"{1e3 * peak / bandwidth:.0f}"]
        for name, peak in zip(("CUDA cores: cuBLAS in fp32", "tensor cores: cuBLAS in fp16"), rates, strict=True)
    ]
    return table("roof|measured:|FLOPs a byte to reach it:", [["memory: a copy", f"{bandwidth:,.0f} GB/s", ""], *rows])


def mutants():
    records = json.loads((RESULTS.parent / "mutants.json").read_text())
    faults = {key: one["fault"] for key, one in records.items() if "does not compile" not in (one["fault"] or "")}
    changes = {
        "index": "an index: `x` for `y`, or `-` for `+`",
        "guard": "a guard: `<=` for `<`, or the wrong one of *and* and *or*",
        "barrier": "a barrier, a wait or a fence, left out",
        "constant": "a constant, one too large",
        "": "**all**",
    }

    def row(kind):
        found = [fault for key, fault in faults.items() if key.endswith(kind)]
        failed = sum(map(bool, found))
        return [changes[kind], len(found), failed, f"{failed / len(found):.0%}", len(found) - failed]

    return table("the fault|mutants:|failed:|share:|survived:", map(row, changes))
