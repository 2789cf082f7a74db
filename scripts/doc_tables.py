"""The tables that update_docs.py puts in the docs."""

import json
from collections.abc import Iterable
from pathlib import Path
from statistics import geometric_mean

from warpsmith.lab.results import records as results

RESULTS = Path(__file__).parent.parent / "results" / "h100"


def table(header: str, rows: Iterable[Iterable[object]]) -> str:
    """`header` is the column names joined by |. One that ends in a colon is aligned to the right."""
    names = header.split("|")
    lines = [[name.rstrip(":") for name in names], ["--:" if name.endswith(":") else "---" for name in names]]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in [*lines, *rows])


def ours(suite: str, peer: str | None = None) -> list[results.Record]:
    """Against one peer: by default the suite's main one, which comes first."""
    _, records = results.load(RESULTS / f"{suite}.json")
    return [one for one in records if one.kernel != one.peer == (peer or records[0].peer) and one.ratio]


def environment(suite: str) -> str:
    facts, _ = results.load(RESULTS / f"{suite}.json")
    return "{gpu}, PyTorch {torch}, Triton {triton}, CUDA {cuda}.".format(**facts)


def summary(*suites: str) -> str:
    def row(suite: str) -> list[object]:
        ratios = [record.ratio for record in ours(suite)]
        figures = (f"{value:.2f}" for value in (geometric_mean(ratios), min(ratios), max(ratios)))
        return [f"`{suite}`", len(ratios), ours(suite)[0].peer, *figures]

    return table("suite|problems:|baseline|geometric mean:|worst:|best:", map(row, suites))


def problems(*suites: str) -> str:
    """Each is SUITE, or SUITE/PEER."""
    return _problems(record for suite in suites for record in ours(*suite.split("/")))


def three_peers(*suites: str) -> str:
    peers = ("copy", "torch", "compiled")

    def rows(suite: str) -> Iterable[list[object]]:
        ratios = {(one.op, one.label, peer): f"{one.ratio:.2f}" for peer in peers for one in ours(suite, peer)}
        for one in ours(suite):
            figures = (ratios.get((one.op, one.label, peer), "") for peer in peers)
            yield [f"`{one.op}`", one.label, f"{one.median_us:.1f}", *figures]

    return table("op|problem|µs:|a copy:|eager PyTorch:|`torch.compile`:", (row for one in suites for row in rows(one)))


def models(*suites: str) -> str:
    def rows(suite: str) -> Iterable[list[object]]:
        _, records = results.load(RESULTS / f"{suite}.json")
        peaks = {(one.label, one.kernel): f"{one.peak_bytes / 2**30:.1f}" for one in records if one.peak_bytes}
        for one in records:
            if one.kernel != one.peer and one.ratio:
                ours = (f"{one.median_us / 1e3:.2f}", peaks.get((one.label, one.kernel), ""))
                theirs = (one.peer, f"{one.peer_us / 1e3:.2f}", peaks.get((one.label, one.peer), ""))
                first = f"{one.first_step_s:.0f}" if one.first_step_s else ""
                yield [one.label.removeprefix("16 x 2048 Llama, "), *ours, *theirs, f"{one.ratio:.2f}", first]

    header = "step|ms:|GiB:|baseline|baseline ms:|baseline GiB:|speedup:|first step, s:"
    return table(header, (row for one in suites for row in rows(one)))


def errors(*suites: str) -> str:
    def row(suite: str) -> list[object]:
        _, records = results.load(RESULTS / f"{suite}.json")
        worst = (max(one.error or 0 for one in records if (one.kernel == one.peer) == side) for side in (False, True))
        return [f"`{suite}`", f"{next(worst):.2f}", records[0].peer, f"{next(worst):.2f}"]

    return table("suite|our error:|baseline|baseline error:", map(row, suites))


def precisions() -> str:
    rows = (
        [one["name"], f"{one['us_4096']:.0f}", f"{one['us_16']:.1f}", f"{one['error']:.1e}", f"{one['bits']:.1f}"]
        for one in json.loads((RESULTS / "precisions.json").read_text())["precisions"]
    )
    return table("precision|µs, 4096 tokens:|µs, 16 tokens:|error:|bits per weight:", rows)


def decoding() -> str:
    record = json.loads((RESULTS / "decoding.json").read_text())
    rows = (
        [
            one["weights"],
            f"{one['token_ms']:.2f}",
            f"{1e3 * one['bytes'] / one['token_ms'] / record['bandwidth']:.0%}",
            f"{one['peak_bytes'] / 2**30:.1f}",
            f"{one['prompt_ms']:.0f}",
            f"{one['first_generate_s']:.0f}",
        ]
        for one in record["formats"]
    )
    return table("weights|ms a token:|of the memory's peak rate:|GiB:|ms for a prompt of 4096:|first call, s:", rows)


def perplexities() -> str:
    rows = (
        [one["weights"], f"{one['perplexity']:.2f}", f"{one['divergence']:.3f}", f"{one['agreement']:.1%}"]
        for one in json.loads((RESULTS / "perplexity.json").read_text())["formats"]
    )
    return table("weights|perplexity:|divergence:|agreement:", rows)


def winograd_errors() -> str:
    rows = json.loads((RESULTS / "precisions.json").read_text())["convolutions"]
    figures = ([one["channels"], *(f"{one[name]:.1e}" for name in ("implicit", "winograd", "tf32"))] for one in rows)
    return table("channels:|implicit GEMM:|Winograd:|implicit GEMM in tf32:", figures)


def losses(below: str, *suites: str) -> str:
    return _problems(record for suite in suites for record in ours(suite) if record.ratio < float(below))


def headline(*places: str) -> str:
    """Each place is SUITE:INDEX."""
    return _problems(ours(suite)[int(index)] for suite, index in (place.split(":") for place in places))


def _problems(records: Iterable[results.Record]) -> str:
    rows = (
        [
            one.label if one.op.startswith("gemm") else f"`{one.op}` {one.label}",
            f"{one.median_us:.1f}",
            f"{one.tflops:.0f}"
            if one.tflops and one.op.startswith(("gemm", "attention", "conv", "grouped", "moe"))
            else "",
            one.peer,
            f"{one.peer_us:.1f}",
            f"{one.ratio:.2f}",
        ]
        for one in records
    )
    return table("problem|µs:|TFLOPS:|baseline|baseline µs:|speedup:", rows)
