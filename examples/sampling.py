"""Samples the next token from the 50 likeliest."""

import torch

import warpsmith as ws

device = "cuda" if torch.cuda.is_available() else "cpu"
logits = torch.randn(2, 32000, device=device)

values, tokens = ws.topk(logits, 50)
choices = torch.multinomial(ws.softmax(values / 0.8, -1), 1)
print(tokens.gather(1, choices).flatten().tolist())
