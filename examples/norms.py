"""A residual stream in bfloat16 with a float32 weight, as in mixed-precision training."""

import torch

import warpsmith as ws

device = "cuda" if torch.cuda.is_available() else "cpu"
stream, update = torch.randn(2, 16, 896, dtype=torch.bfloat16, device=device)
weight = torch.ones(896, device=device, requires_grad=True)

normed, stream = ws.add_rms_norm(update, stream, weight, eps=1e-6)
ws.softmax(normed, -1)[:, 0].sum().backward()
print(f"{normed.dtype} rows of size {normed.float().square().mean().sqrt():.2f}, and a {weight.grad.dtype} gradient")
