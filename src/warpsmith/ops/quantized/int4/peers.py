"""What the product by a 4-bit weight is measured against."""

from collections.abc import Callable
from typing import Any

from warpsmith.ops.compressed.peers import PreparedPeer
from warpsmith.ops.quantized.int4.packing import values_of


class Cublas(PreparedPeer):
    name = "cublas"
    summary = "cuBLAS on the weight in 16 bits, which is dequantized outside the timing"

    def prepare(self, given: dict[str, Any]) -> Callable[[], Any]:
        x = given["a"]
        weight = values_of(given["b"], given["n"], given["k"], x.dtype)
        return lambda: x @ weight.T
