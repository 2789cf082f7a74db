"""One linear layer with 8-bit weights, with fp8 on both sides, and with a 2:4 sparse weight."""

import torch

import warpsmith as ws

device = "cuda" if torch.cuda.is_available() else "cpu"
x = torch.randn(16, 256, dtype=torch.bfloat16, device=device)
weight = torch.randn(128, 256, dtype=torch.bfloat16, device=device)
exact = x.float() @ weight.float().T

results = {
    "int8 weights": ws.linear(x, ws.quantize(weight, torch.int8)),
    "fp8": ws.linear(ws.quantize(x, "e4m3", "group"), ws.quantize(weight, "e4m3", "block")),
    "2:4, pruned": ws.linear(x, ws.sparsify(weight, prune=True)),
}
for name, result in results.items():
    print(f"{name}: off by {(result - exact).norm() / exact.norm():.1%}")
