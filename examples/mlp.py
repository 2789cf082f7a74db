"""A gated MLP, forward and backward: two GEMMs and one elementwise kernel."""

import torch

import warpsmith as ws

device = "cuda" if torch.cuda.is_available() else "cpu"
x = torch.randn(32, 128, device=device, requires_grad=True)
gate_up, down = torch.randn(2 * 256, 128, device=device) / 16, torch.randn(128, 256, device=device) / 16

gate, up = ws.linear(x, gate_up).chunk(2, -1)  # views, which swiglu reads where they lie
y = ws.add(x, ws.linear(ws.swiglu(gate, up), down))
y.sum().backward()
print(ws.explain(ws.swiglu, gate, up))
