"""A mixture-of-experts layer, forward and backward."""

import torch

import warpsmith as ws

options = {"dtype": torch.bfloat16, "device": "cuda" if torch.cuda.is_available() else "cpu"}
tokens, experts, hidden, inner = 32, 4, 64, 32
x = torch.randn(tokens, hidden, **options)
shapes = [(experts, hidden), (experts, 2 * inner, hidden), (experts, hidden, inner)]
router, gate_up, down = ((torch.randn(shape, **options) / 8).requires_grad_() for shape in shapes)

weights, chosen = ws.route(ws.linear(x, router), k=2)
ws.moe(x, weights, chosen, gate_up, down).square().sum().backward()
print("tokens of each expert:", chosen.flatten().bincount().tolist(), "router's gradient:", router.grad.norm().item())
