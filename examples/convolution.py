"""A ResNet block in channels-last memory, with each bias and the first ReLU fused."""

import torch

import warpsmith as ws

options = {"dtype": torch.float16, "device": "cuda" if torch.cuda.is_available() else "cpu"}
x = torch.randn(2, 32, 8, 8, **options).to(memory_format=torch.channels_last)
first, second = (torch.nn.Conv2d(32, 32, 3, **options).to(memory_format=torch.channels_last) for _ in range(2))

with torch.no_grad():
    hidden = ws.conv2d(x, first.weight, first.bias, padding=1, activation="relu")
    y = ws.relu(ws.add(x, ws.conv2d(hidden, second.weight, second.bias, padding=1)))
print(y.shape, ws.explain(ws.conv2d, x, first.weight, padding=1), sep="\n")
