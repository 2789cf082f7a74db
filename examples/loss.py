"""A language model's loss, without ever holding all of its logits."""

import torch

import warpsmith as ws

device = "cuda" if torch.cuda.is_available() else "cpu"
hidden = torch.randn(2, 16, 64, device=device, requires_grad=True)
head = torch.nn.Linear(64, 500, bias=False, device=device)
labels = torch.randint(500, (2, 16), device=device)
labels[0, :4] = -100  # a prompt, which is not learned

loss = ws.linear_cross_entropy(hidden, head.weight, labels, label_smoothing=0.1)
loss.backward()
whole = ws.cross_entropy(head(hidden).flatten(0, 1), labels.flatten(), label_smoothing=0.1)
print(f"in chunks {loss.item():.4f}, from all the logits {whole.item():.4f}")
