"""Texts with a common start, packed so that a causal tower sees no padding and does not repeat that start.

Several texts share a row, and a mask keeps them apart. As the mask alone decides what a token sees, the order within
a row is free: the end tokens, which carry the result, come first, and the prompts last, as `run_tower` wants them.
"""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

ROW_TOKENS = 128  # attention grows with its square; the common start is computed once a row
_COMMON, _PADDING = -1, -2  # owners of tokens that belong to no one text


class PackedTexts(NamedTuple):
    tokens: Tensor  # [G, N]: G rows, without the P tokens of the context
    positions: Tensor  # [G, N], in the token's own text
    mask: Tensor  # [G, 1, N + P, N + P]
    ends: Tensor  # [K]: each text's end token, as an index into the flattened [G, outputs]
    outputs: int


def pack_texts(texts: Tensor, context: int, device: torch.device) -> PackedTexts:
    """`texts` [K, L] are the tokenizer's rows. Each has a start token, then the same `context` tokens."""
    ids, ends = texts.tolist(), texts.argmax(1).tolist()  # the end token has the highest number
    starts = [0, *accumulate(end - context for end in ends)]
    count = -(-starts[-1] // ROW_TOKENS)
    members: dict[int, list[int]] = {}
    for text, start in enumerate(starts[:-1]):
        members.setdefault(start * count // starts[-1], []).append(text)

    rows = [  # of (token, position, owner)
        [(ids[k][ends[k]], ends[k], k) for k in group]
        + [(ids[0][0], 0, _COMMON)]
        + [(ids[k][at], at, k) for k in group for at in range(context + 1, ends[k])]
        for group in members.values()
    ]
    length, outputs = max(map(len, rows)), max(map(len, members.values()))
    slots = [(0, at, _COMMON) for at in range(1, context + 1)]
    table = torch.tensor([row + [(0, 0, _PADDING)] * (length - len(row)) + slots for row in rows], device=device)
    tokens, positions, owners = table.unbind(2)
    related = (owners[:, None] == owners[..., None]) | (owners[:, None] == _COMMON)
    mask = related & (positions[:, None] <= positions[..., None])
    places = [row * outputs + at for row, group in enumerate(members.values()) for at in range(len(group))]
    return PackedTexts(
        tokens[:, :length], positions[:, :length], mask[:, None], torch.tensor(places, device=device), outputs
    )
