"""Runs a batch as one row of tokens, with no padding, in which what sequences begin with in common stands once.

A step's answers share their questions. Every layer but attention treats tokens singly, so it runs on that row as it is.
Attention alone sees whole sequences again, laid out by index, and runs the usual causal kernel on them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface

from rl_train_slime.servers.coderm.encoding import Tokens

ATTENTION = "rl_train_packed"
_FAMILIES = ("qwen2", "qwen3", "llama")
# The others choose their frequencies by the longest sequence, which would make a score depend on its batch.
_FIXED_ROPE = ("default", "linear", "llama3", "yarn")
_SHORTEST_SHARE = 0.8  # Of a rectangle's width, which bounds the attention that is spent on padding.


@dataclass(frozen=True)
class _Rectangle:
    """Sequences of about the same length. Padding follows each, where causal attention never looks."""

    slots: Any
    """For each sequence and position, the token's place in the row."""
    own_cells: Any
    """The cells, counted across the rectangle, of tokens that no earlier sequence has."""
    own_slots: Any


def can_pack(config: Any) -> bool:
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    has_window = getattr(config, "use_sliding_window", False)
    return config.model_type in _FAMILIES and not has_window and rope.get("rope_type", "default") in _FIXED_ROPE


def packed_scores(model: Any, batch: Sequence[Tokens]) -> list[float]:
    """`model` must use the attention named ATTENTION."""
    sequences = [_up_to_last_real_token(tokens, model.config.pad_token_id) for tokens in batch]
    slots, shared = _places(sequences)
    size = sum(map(len, sequences)) - sum(shared)
    row, positions = np.empty(size, np.int64), np.empty(size, np.int64)
    for tokens, places in zip(sequences, slots, strict=True):
        row[places], positions[places] = tokens, np.arange(len(tokens))
    hidden = model.base_model(
        input_ids=torch.as_tensor(row, device=model.device)[None],
        position_ids=torch.as_tensor(positions, device=model.device)[None],
        use_cache=False,
        rectangles=_rectangles(slots, shared, model.device),
    ).last_hidden_state[0]
    last = hidden[[int(places[-1]) for places in slots]]
    # bf16 has 256 values between 0.25 and 1, so a head in it would give ties to answers that the model tells apart.
    return list((last.float() @ model.score.weight.float()[0]).tolist())


def _up_to_last_real_token(tokens: Tokens, pad: int | None) -> Tokens:
    """transformers reads the score there, even where the chat template itself ends with the pad token."""
    real = np.flatnonzero(tokens != (-1 if pad is None else pad))
    return tokens[: real.max(initial=0) + 1]


def _places(sequences: Sequence[Tokens]) -> tuple[list[Tokens], list[int]]:
    """Each sequence's places in the row, and how many of them it shares. Sorted neighbours share the most."""
    slots, shared = list(sequences), [0] * len(sequences)
    size, previous = 0, None
    for number in sorted(range(len(sequences)), key=lambda number: sequences[number].tobytes()):
        tokens = sequences[number]
        slots[number] = np.empty_like(tokens)
        if previous is not None:
            shared[number] = _common_length(tokens, sequences[previous])
            slots[number][: shared[number]] = slots[previous][: shared[number]]
        new = len(tokens) - shared[number]
        slots[number][shared[number] :] = np.arange(size, size + new)
        size, previous = size + new, number
    return slots, shared


def _common_length(one: Tokens, other: Tokens) -> int:
    length = min(len(one), len(other))
    return int(np.flatnonzero(one[:length] != other[:length]).min(initial=length))


def _rectangles(slots: Sequence[Tokens], shared: Sequence[int], device: Any) -> list[_Rectangle]:
    groups: list[list[int]] = []
    for number in sorted(range(len(slots)), key=lambda number: -len(slots[number])):
        if not groups or len(slots[number]) < _SHORTEST_SHARE * len(slots[groups[-1][0]]):
            groups.append([])
        groups[-1].append(number)
    rectangles = []
    for group in groups:
        width = len(slots[group[0]])
        padded = np.stack([np.pad(slots[number], (0, width - len(slots[number])), "edge") for number in group])
        own = [line * width + np.arange(shared[number], len(slots[number])) for line, number in enumerate(group)]
        cells = np.concatenate(own)
        indexes = (padded, cells, padded.ravel()[cells])
        rectangles.append(_Rectangle(*(torch.as_tensor(each, device=device) for each in indexes)))
    return rectangles


def _attend(
    module: Any, query: Any, key: Any, value: Any, mask: None, *, rectangles: list[_Rectangle], scaling: float, **_: Any
) -> tuple[Any, None]:
    """States come as (1, heads, tokens, size), and the result goes as (1, tokens, heads, size)."""
    # Of the kernels that need no square matrix, only some can share key heads: none in fp32, nor on an older GPU.
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for states in (key, value))
    by_token = [states[0].transpose(0, 1) for states in (query, key, value)]
    result = query.new_empty(by_token[0].shape)
    for rectangle in rectangles:
        laid_out = (states[rectangle.slots].transpose(1, 2) for states in by_token)
        attended = torch.nn.functional.scaled_dot_product_attention(*laid_out, is_causal=True, scale=scaling)
        result[rectangle.own_slots] = attended.transpose(1, 2).flatten(0, 1)[rectangle.own_cells]
    return result[None], None


AttentionInterface.register(ATTENTION, _attend)
