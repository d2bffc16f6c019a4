"""Decoder layers at Llama 3 8B's widths, as PyTorch's users have them."""

from __future__ import annotations

import math
from typing import Any

import torch
from transformers import LlamaConfig
from transformers.models.llama import modeling_llama as llama

WIDTHS = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}


class CappedWindowAttention(llama.LlamaAttention):
    """Gemma 2's kind of attention, from its formula."""

    cap, window = 50.0, 1024

    def forward(self, hidden_states: Any, position_embeddings: Any, **_: Any) -> Any:
        batch, tokens, _ = hidden_states.shape
        q, k, v = (
            project(hidden_states).view(batch, tokens, -1, self.head_dim).transpose(1, 2)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k = llama.apply_rotary_pos_emb(q, k, *position_embeddings)
        k, v = (each.repeat_interleave(self.num_key_value_groups, dim=1) for each in (k, v))
        scores = q @ k.transpose(-1, -2) / math.sqrt(self.head_dim)
        scores = self.cap * torch.tanh(scores / self.cap)
        position = torch.arange(tokens, device=q.device)
        back = position[:, None] - position[None, :]
        scores = scores.masked_fill((back < 0) | (back >= self.window), -math.inf)
        mixed = torch.softmax(scores, dim=-1) @ v
        return self.o_proj(mixed.transpose(1, 2).reshape(batch, tokens, -1)), None


def decoder_layer(is_capped: bool, tokens: int, device: str) -> tuple[Any, Any, dict[str, Any]]:
    """The layer in bf16, its input, and its other arguments."""
    config = LlamaConfig(**WIDTHS, attn_implementation="sdpa")
    with torch.device(device):
        layer = llama.LlamaDecoderLayer(config, 0)
        if is_capped:
            layer.self_attn = CappedWindowAttention(config, 0)
        x = torch.randn(1, tokens, config.hidden_size, dtype=torch.bfloat16, requires_grad=True)
        angles = torch.arange(tokens)[None, :, None] * 5e5 ** -(torch.arange(128) % 64 / 64)
    return layer.bfloat16(), x, {"position_embeddings": (angles.cos().bfloat16(), angles.sin().bfloat16())}
