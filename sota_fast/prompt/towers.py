"""CLIP's transformer blocks with deep prompts, computing only what reaches the output."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention


def run_tower(blocks: Any, tokens: Tensor, prompts: Tensor, outputs: int, mask: Tensor | None = None) -> Tensor:
    """The last block's result [B, outputs, W] for the first `outputs` of `tokens` [B, N, W].

    Block i also attends to `prompts[i]` [P, W]. The last prompts travel on through the deeper blocks; the others'
    results would be overwritten, so they serve as keys and values only. `mask` [B, 1, N + P, N + P] is true where a
    token may look.
    """
    own = tokens.shape[1]
    for i, block in enumerate(blocks):
        if i < len(prompts):
            tokens = torch.cat([tokens, prompts[i].to(tokens.dtype).expand(len(tokens), -1, -1)], 1)
        wanted = outputs if i + 1 == len(blocks) else own if i + 1 < len(prompts) else tokens.shape[1]
        tokens = _run_block(block, tokens, wanted, None if mask is None else mask[:, :, :wanted])
    return tokens


def _run_block(block: Any, tokens: Tensor, wanted: int, mask: Tensor | None) -> Tensor:
    """open_clip's ResidualAttentionBlock, for the first `wanted` tokens."""
    attention = block.attn
    projected = linear(block.ln_1(tokens), attention.in_proj_weight, attention.in_proj_bias)
    # Unbinding before the transpose lets the backward pass write the three gradients in place, with no further copy.
    queries, keys, values = (x.transpose(1, 2) for x in projected.unflatten(2, (3, attention.num_heads, -1)).unbind(2))
    mixed = scaled_dot_product_attention(queries[:, :, :wanted], keys, values, mask).transpose(1, 2).flatten(2)
    tokens = tokens[:, :wanted] + block.ls_1(attention.out_proj(mixed))
    return tokens + block.ls_2(block.mlp(block.ln_2(tokens)))
