"""A packed batch of two prompts, and then the same last tokens decoded from a paged cache."""

import torch

import warpsmith as ws

device = "cuda" if torch.cuda.is_available() else "cpu"
q, k, v = (torch.randn(20 + 30, heads, 64, dtype=torch.float16, device=device) for heads in (4, 2, 2))
offsets = torch.tensor([0, 20, 50], dtype=torch.int32, device=device)
prompts = ws.attention_varlen(q, k, v, offsets, offsets, 30, 30, is_causal=True)

page_table = torch.tensor([[3, 0], [1, 2]], dtype=torch.int32, device=device)
k_cache, v_cache = torch.empty(2, 4, 2, 16, 64, dtype=torch.float16, device=device)  # 4 pages of 16 tokens
for sample, tokens in enumerate((slice(0, 20), slice(20, 50))):
    positions = torch.arange(tokens.stop - tokens.start, device=device)
    pages, rows = page_table[sample, positions // 16], positions % 16
    k_cache[pages, :, rows], v_cache[pages, :, rows] = k[tokens], v[tokens]

last = offsets[1:] - 1
decoded = ws.attention_decode(q[last][:, :, None], k_cache, v_cache, offsets.diff(), page_table=page_table)
print("they agree:", torch.allclose(decoded[:, :, 0], prompts[last], atol=2e-3))
