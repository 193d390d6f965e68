"""Scaled RoPE: the context that it allows, and dynamic RoPE in a batch of several requests.

Dynamic RoPE, of which longrope counts as a kind here, picks its frequencies by the length of the
sequence. transformers' ``generate`` rotates a prompt by the prompt's length, and each later token
by the length that this token gives the sequence. The runner does the same for each request,
whatever else is in the step.
"""

import re
import sys
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig


def context_length(config: PreTrainedConfig) -> int:
    """``max_position_embeddings``, or more if a RoPE factor stretches the trained context."""
    config = config.get_text_config()
    positions: int = config.max_position_embeddings
    rope = getattr(config, "rope_parameters", None) or {}
    rope = rope.get("full_attention", rope) or {}
    kind = rope.get("rope_type")
    # Gemma 3's max_position_embeddings includes its linear factor already.
    if kind == "dynamic" or (kind == "linear" and config.model_type != "gemma3_text"):
        trained = positions
    elif kind == "yarn":
        trained = rope.get("original_max_position_embeddings") or positions
    else:
        return positions
    return max(positions, int(trained * (rope.get("factor") or 1)))


def dynamic_ropes(model: torch.nn.Module) -> list[Any]:
    ropes = (each for each in model.modules() if "rope_type" in vars(each))
    return [each for each in ropes if re.search("dynamic|longrope", str(each.rope_type))]


def _switches(rope: Any) -> list[int]:
    """The lengths past which a module takes longrope's long factors, for any type of layer."""
    given = rope.config.rope_parameters
    kinds = (
        [given[name] for name in rope.rope_type] if isinstance(rope.rope_type, dict) else [given]
    )
    return [x["original_max_position_embeddings"] for x in kinds if x["rope_type"] == "longrope"]


def original_context(rope: Any) -> int:
    """The length past which a dynamic RoPE module changes its frequencies."""
    return int(min([rope.original_max_seq_len, *_switches(rope)]))


def settled_length(rope: Any) -> int:
    """The length from which its frequencies no longer change. Only longrope has one."""
    return sys.maxsize if "dynamic" in str(rope.rope_type) else int(max(_switches(rope))) + 1


class RopePerRequest:
    """The ``forward`` of a twin's dynamic RoPE module."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._shortest, self._longest = original_context(module), settled_length(module)
        self.lengths: Sequence[int] = ()  # For each token of the step, the length to rotate it by.

    def __call__(self, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        module, start, angles = self._module, 0, []
        lengths = (min(max(n, self._shortest), self._longest) for n in self.lengths)
        for length, tokens in groupby(lengths):
            end = start + len(list(tokens))
            # The module takes the largest position for the length, so one is added and cut off.
            last = position_ids.new_full((*position_ids.shape[:-1], 1), length - 1)
            positions = torch.cat([position_ids[..., start:end], last], -1)
            self._reset()
            both = type(module).forward(module, x, positions, *args, **kwargs)
            angles.append([each[:, :-1] for each in both])
            start = end
        return tuple(torch.cat(parts, 1) for parts in zip(*angles, strict=True))

    def _reset(self) -> None:
        """The module keeps the frequencies of the longest sequence that it has seen: undo that."""
        module = self._module
        layer_types = module.rope_type if isinstance(module.rope_type, dict) else ()
        for prefix in [f"{name}_" for name in layer_types] or [""]:
            # A copy, because longrope writes to it in place.
            original = getattr(module, f"{prefix}original_inv_freq").clone()
            setattr(module, f"{prefix}inv_freq", original)
            setattr(module, f"{prefix}max_seq_len_cached", module.original_max_seq_len)
