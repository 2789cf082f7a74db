"""Two models in plain PyTorch, written as their users write them and with no thought of our kernels."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from warpsmith.lab.timing.models.cases import ModelCase

LATENT_CHANNELS = 64


def _mlp(case: ModelCase) -> nn.Module:
    return nn.Sequential(nn.Linear(case.hidden, case.inner), nn.GELU("tanh"), nn.Linear(case.inner, case.hidden))


class _Gpt2Block(nn.Module):
    def __init__(self, case: ModelCase) -> None:
        super().__init__()
        self.heads = case.heads
        self.attention_norm = nn.LayerNorm(case.hidden)
        self.qkv = nn.Linear(case.hidden, 3 * case.hidden)
        self.out = nn.Linear(case.hidden, case.hidden)
        self.mlp_norm = nn.LayerNorm(case.hidden)
        self.mlp = _mlp(case)

    def forward(self, x: Tensor, is_future: Tensor) -> Tensor:
        batch, length, hidden = x.shape
        parts = self.qkv(self.attention_norm(x)).split(hidden, dim=-1)
        q, k, v = (part.view(batch, length, self.heads, -1).transpose(1, 2) for part in parts)
        scores = q @ k.transpose(-2, -1) / math.sqrt(q.shape[-1])
        weights = scores.masked_fill(is_future, -math.inf).softmax(dim=-1)
        x = x + self.out((weights @ v).transpose(1, 2).reshape(batch, length, hidden))
        return x + self.mlp(self.mlp_norm(x))


class Gpt2(nn.Module):
    """Attention is spelled out, and the output layer shares the embedding's weight. It returns the loss."""

    is_future: Tensor

    def __init__(self, case: ModelCase) -> None:
        super().__init__()
        self.tokens = nn.Embedding(case.vocabulary, case.hidden)
        self.positions = nn.Embedding(case.length, case.hidden)
        self.blocks = nn.ModuleList(_Gpt2Block(case) for _ in range(case.layers))
        self.norm = nn.LayerNorm(case.hidden)
        self.register_buffer("is_future", torch.ones(case.length, case.length, dtype=torch.bool).triu(1))
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=0.02)

    def forward(self, input_ids: Tensor, labels: Tensor) -> Tensor:
        length = input_ids.shape[1]
        x = self.tokens(input_ids) + self.positions.weight[:length]
        for block in self.blocks:
            x = block(x, self.is_future[:length, :length])
        logits = functional.linear(self.norm(x), self.tokens.weight)
        return functional.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    even, odd = x.float().unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], dim=-1).flatten(-2).to(x.dtype)


class _DiffusionBlock(nn.Module):
    def __init__(self, case: ModelCase) -> None:
        super().__init__()
        self.heads = case.heads
        self.modulation = nn.Linear(case.hidden, 6 * case.hidden)
        self.norm = nn.LayerNorm(case.hidden, elementwise_affine=False)
        self.qkv = nn.Linear(case.hidden, 3 * case.hidden)
        self.q_norm = nn.RMSNorm(case.hidden // case.heads, eps=1e-6)
        self.k_norm = nn.RMSNorm(case.hidden // case.heads, eps=1e-6)
        self.out = nn.Linear(case.hidden, case.hidden)
        self.mlp = _mlp(case)

    def forward(self, x: Tensor, condition: Tensor, angles: Tensor) -> Tensor:
        modulation = self.modulation(functional.silu(condition))[:, None]
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = modulation.chunk(6, dim=-1)
        qkv = self.qkv(self.norm(x) * (1 + scale) + shift)
        q, k, v = qkv.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        q = _rotate(self.q_norm(q), angles)
        k = _rotate(self.k_norm(k), angles)
        attended = functional.scaled_dot_product_attention(q, k, v)
        x = x + gate * self.out(attended.transpose(1, 2).flatten(2))
        return x + mlp_gate * self.mlp(self.norm(x) * (1 + mlp_scale) + mlp_shift)


class DiffusionTransformer(nn.Module):
    """With adaptive norms, normed queries and keys, and RoPE. It returns the predicted noise."""

    def __init__(self, case: ModelCase) -> None:
        super().__init__()
        self.pairs = case.hidden // case.heads // 2
        self.embed = nn.Linear(LATENT_CHANNELS, case.hidden)
        self.blocks = nn.ModuleList(_DiffusionBlock(case) for _ in range(case.layers))
        self.norm = nn.LayerNorm(case.hidden)
        self.out = nn.Linear(case.hidden, LATENT_CHANNELS)

    def forward(self, latents: Tensor, condition: Tensor) -> Tensor:
        frequencies = 10000.0 ** -(torch.arange(self.pairs, device=latents.device) / self.pairs)
        angles = torch.arange(latents.shape[1], device=latents.device)[:, None] * frequencies
        x = self.embed(latents)
        for block in self.blocks:
            x = block(x, condition, angles)
        return self.out(self.norm(x))
