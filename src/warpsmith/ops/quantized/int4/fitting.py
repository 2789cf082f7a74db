"""Chooses each group's scale and zero point. `quantize.cu` takes the same steps, and gives the same bits.

The 16 codes first span the group's range, widened to hold zero. A narrower span clips the extremes and rounds the rest
more finely, so several are tried, and the one with the least sum of fourth powers of the errors is kept. The sum of
squares would clip more, and a model depends most on its largest weights.
"""

import torch
from torch import Tensor

from warpsmith.ops.quantized.formats import LEAST_SCALE
from warpsmith.ops.quantized.int4.packing import Groups

SPANS = (32, 31, 30, 29, 28, 27)  # in 32nds of the range


def fit(x: Tensor) -> Groups:
    """`x` is in groups. One with an Inf or a NaN becomes zeros with a scale of NaN."""
    largest = torch.finfo(torch.float16 if x.dtype == torch.float16 else torch.bfloat16).max
    x = x.float()
    is_finite = x.isfinite().all(-1, keepdim=True)
    x = x.where(is_finite, 0)
    low, high = x.amin(-1, keepdim=True).clamp(max=0), x.amax(-1, keepdim=True).clamp(min=0)
    unit = high * (1 / 480) - low * (1 / 480)  # a 32nd of the range, over 15 steps. The range itself might overflow
    scales = [(unit * span).bfloat16().float().clamp(min=LEAST_SCALE) for span in SPANS]
    zero_point = (-low * scales[0].reciprocal()).round().clamp(max=15)

    def steps_for(scale: Tensor) -> tuple[Tensor, Tensor]:
        """Before and after rounding."""
        reciprocal = scale.reciprocal()
        reach = (reciprocal * largest).floor()  # more steps would overflow the dtype
        exact = x * reciprocal
        return exact, exact.round().clamp_(-zero_point.minimum(reach), (15 - zero_point).minimum(reach))

    def error_of(scale: Tensor) -> Tensor:
        """Summed in integers, so that the order does not matter."""
        exact, rounded = steps_for(scale)
        total = exact.sub_(rounded).mul_(16).square_().square_().int().sum(-1, keepdim=True, dtype=torch.int32)
        return total.float() * (scale / scales[0]).square().square()

    best, least = scales[0], error_of(scales[0])
    for scale in scales[1:]:
        error = error_of(scale)
        best = scale.where(error < least, best)
        least = least.minimum(error)
    codes = steps_for(best)[1] + zero_point
    nan = torch.full_like(best, 0x7FC0, dtype=torch.int16).view(torch.bfloat16)  # a conversion's differs by device
    return Groups(codes.to(torch.uint8), best.bfloat16().where(is_finite, nan), zero_point.to(torch.uint8))
