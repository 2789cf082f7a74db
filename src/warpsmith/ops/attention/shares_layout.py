"""For the backward passes whose blocks keep keys: the shares of a group of heads, and the launches that end them."""

from warpsmith.ops._layout.rounding import ceil_div
from warpsmith.ops._layout.tiled import add_launch
from warpsmith.ops._layout.walk import scratch
from warpsmith.ops.attention import shares
from warpsmith.ops.attention.order import make_order
from warpsmith.ops.attention.portable.layout import add_mask_grad
from warpsmith.ops.attention.problem import Workload
from warpsmith.ops.attention.scoring import Scoring
from warpsmith.ops.attention.statistics import Statistics
from warpsmith.runtime.device import Device
from warpsmith.runtime.kernel import Settings
from warpsmith.runtime.plan import Plan

_TILE = 128  # keys that a block keeps


def share_count(work: Workload, device: Device, settings: Settings) -> int:
    """The fewest that give each SM several blocks. A mask is likely to make them short, so it needs fewer."""
    if "shares" in settings:
        if work.group % settings["shares"]:
            raise ValueError(f"shares must divide the {work.group} heads of a group, got {settings['shares']}")
        return settings["shares"]
    wanted = device.sms * (6 if "mask" in work.given else 12 if work.is_uneven else 3)
    blocks = work.sequences * work.kv_heads * ceil_div(work.keys, _TILE)
    enough = (n for n in range(1, work.group) if work.group % n == 0 and n * blocks >= wanted)
    return next(enough, work.group)


def allocate_shares(plan: Plan, work: Workload, count: int) -> tuple[str, str]:
    """The names of what the main kernel writes dK and dV to."""
    if count == 1:
        return "k_grad", "v_grad"
    for name in "kv":
        batch, heads, tokens, width = work.given[name].shape
        work.given[f"{name}_shares"] = scratch(plan, work.dtype, (batch, heads * count, tokens, width))
    return "k_shares", "v_shares"


def add_last_launches(plan: Plan, work: Workload, statistics: Statistics, scoring: Scoring, count: int) -> None:
    if count > 1:
        order = make_order(work.sequences, work.kv_heads, 1, ceil_div(work.keys, shares.ROWS.value))
        sums = [tuple(work.heads_of(plan, f"{name}_{kind}") for name in "kv") for kind in ("shares", "grad")]
        add_launch(plan, shares.attention_sum_shares, 4, (order.count, 1, 1), (*sums, work.batch(), order, count))
    add_mask_grad(plan, work, statistics, scoring._replace(mask=work.mask("mask")))
    work.add_leftovers(plan)
