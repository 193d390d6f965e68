"""As `_mixers`, for models that choose or compress keys: Qwen4, MiniMax-M3, DeepSeek V4."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from octavo.runner._mixers import Angles, Calls


def _rope_of(module: Any) -> Callable[..., Any]:
    """The family's own RoPE, for ``[1, tokens, heads, dim]``."""
    return partial(sys.modules[type(module).__module__].apply_rotary_pos_emb, unsqueeze_dim=2)


def _heads(module: Any, x: Tensor) -> Any:
    return x.unflatten(-1, (-1, module.head_dim))


def _attend_to_lists(
    self: Any, x: Tensor, q: Tensor, indices: Tensor, angles: Angles, calls: Calls
) -> Tensor:
    """Takes and gives ``[1, tokens, ...]``. `q` is not yet normed."""
    k, v = (_heads(self, project(x)) for project in (self.k_proj, self.v_proj))
    q, k = _rope_of(self)(self.q_norm(q), self.k_norm(k), *angles)
    return calls.popleft()(q[0], k[0], v[0], indices, self.scaling).flatten(1)[None].to(x.dtype)


def _minimax_attention(
    self: Any, hidden_states: Tensor, position_embeddings: Angles, **kwargs: Any
) -> Any:
    x, indexer, calls = hidden_states, self.indexer, kwargs["octavo_layers"]
    if indexer is None:
        return type(self).forward(self, x, position_embeddings, **kwargs)
    q = indexer.q_norm(_heads(indexer, indexer.q_proj(x)))
    k = indexer.k_norm(_heads(indexer, indexer.k_proj(x)))
    q, k = _rope_of(self)(q, k, *(each[..., : indexer.head_dim] for each in position_embeddings))
    blocks = calls.popleft()(q[0], k[0, :, 0], None)
    q = _heads(self, self.q_proj(x))
    return self.o_proj(_attend_to_lists(self, x, q, blocks, position_embeddings, calls)), None


def _qwen4_groups(self: Any, x: Tensor, angles: Angles, calls: Calls) -> Tensor:
    """The groups that each token attends to.

    A group's key is the mean of its tokens' keys, rotated by the angles of its first token. A
    convolution gives both at the group's last token, and its state is the unfinished group.
    """
    dim, ratio, rope = self.index_head_dim, self.compress_ratio, _rope_of(self)
    q, k = self.index_qk_proj(x).split([self.index_n_heads * dim, dim], -1)
    q = rope(self.q_layernorm(q.unflatten(-1, (-1, dim))), None, *angles)
    rows = torch.cat([k, *angles], -1)[0]
    first = torch.eye(1, ratio, device=x.device).expand(rows.shape[1] - dim, -1)
    weight = torch.cat([first.new_full((dim, ratio), 1 / ratio), first])
    k, first_angles = calls.popleft()(rows, weight, None)[None].tensor_split([dim], -1)
    k = rope(self.k_layernorm(k)[:, :, None], None, *first_angles.chunk(2, -1))
    return calls.popleft()(q[0], k[0, :, 0], None)


def _qwen4_attention(
    self: Any, x: Tensor, angles: Angles, *, octavo_layers: Calls, **_: Any
) -> tuple[Tensor, None]:
    groups = _qwen4_groups(self.indexer, x, angles, octavo_layers)
    q, gate = self.q_proj(x).unflatten(-1, (-1, 2 * self.head_dim)).chunk(2, -1)
    out = _attend_to_lists(self, x, q, groups, angles, octavo_layers)
    return self.o_proj(out * gate.flatten(2).sigmoid()), None


def _ngram_embedding(self: Any, calls: Calls, input_ids: Tensor, *_: Any, **__: Any) -> Any:
    """A convolution lines up the ids that end at each token. The module then embeds each line.

    Before a sequence stand end tokens, and a convolution has zeros there, so ids count from it.
    """
    ids = (input_ids[0, :, None] - self.eos_token_id).float().repeat(1, self.ngram_size)
    lines = calls.popleft()(ids, torch.eye(self.ngram_size, device=ids.device), None)
    return type(self).forward(self, lines.long() + self.eos_token_id, None)[None, :, -1]


def _dilated_convolution(conv: Any, calls: Calls, x: Tensor, *_: Any, **__: Any) -> Tensor:
    """It runs as a wider convolution, with weights of zero in the gaps."""
    [dilation] = conv.dilation
    spread = torch.nn.functional.pad(conv.weight[:, 0, :, None], (dilation - 1, 0))
    return calls.popleft()(x[0], spread.flatten(1)[:, dilation - 1 :].contiguous(), conv.bias)[None]


def _qwen4_layer(self: Any, *args: Any, **kwargs: Any) -> Any:
    """Not every release of transformers hands the keywords on to the per-layer embedding."""
    if (ple := self.ple) is not None:
        calls = kwargs["octavo_layers"]
        ple.ple_embedding.forward = partial(_ngram_embedding, ple.ple_embedding, calls)
        ple._short_conv = partial(_dilated_convolution, ple.conv1d, calls)
    return type(self).forward(self, *args, **kwargs)


def _compress(self: Any, x: Tensor, positions: Tensor, calls: Calls) -> Tensor:
    """``[tokens, head_dim]``: at each token that ends a group, the group's key."""
    rows = torch.cat([self.kv_proj(x), self.gate_proj(x)], -1)[0]
    k = self.kv_norm(calls.popleft()(rows, self.position_bias))[None, :, None]
    angles = self.rotary_emb(k, positions - (self.compress_rate - 1), layer_type="compress")
    result: Tensor = _rope_of(self)(k, *angles)[0, :, 0]
    return result


def _deepseek_v4_attention(
    self: Any,
    hidden_states: Tensor,
    position_embeddings: dict[str, Angles],
    position_ids: Tensor,
    *,
    octavo_layers: Calls,
    **_: Any,
) -> tuple[Tensor, None]:
    x, rope, (cos, sin) = hidden_states, _rope_of(self), position_embeddings[self.rope_layer_type]
    q_latent = self.q_a_norm(self.q_a_proj(x))
    q = rope(self.q_b_norm(_heads(self, self.q_b_proj(q_latent))), cos, sin)[0]
    kv = rope(_heads(self, self.kv_norm(self.kv_proj(x))), cos, sin)[0, :, 0]
    compressed = indices = None
    if self.compressor is not None:
        compressed = _compress(self.compressor, x, position_ids, octavo_layers)
    if (indexer := getattr(self.compressor, "indexer", None)) is not None:
        index_k = _compress(indexer, x, position_ids, octavo_layers)
        index_q = rope(_heads(indexer, indexer.q_b_proj(q_latent)), cos, sin)[0]
        weights = indexer.scorer.weights_proj(x)[0].float()
        indices = octavo_layers.popleft()(index_q, index_k, weights)
    out = octavo_layers.popleft()(q, kv, compressed, indices, self.sinks.float(), self.scaling)
    # The values are the rotated keys, so the result is rotated back.
    out = rope(out[None].to(x.dtype), cos, -sin).reshape(*x.shape[:2], self.config.o_groups, -1)
    return self.o_b_proj(self.o_a_proj(out).flatten(2)), None


SPARSE_FORWARDS: dict[str, Callable[..., Any]] = {
    "DeepseekV4Attention": _deepseek_v4_attention,
    "MiniMaxM3VLAttention": _minimax_attention,
    "Qwen4ExpTextAttention": _qwen4_attention,
    "Qwen4ExpTextDecoderLayer": _qwen4_layer,
    "Qwen4MoeTextAttention": _qwen4_attention,
    "Qwen4MoeTextDecoderLayer": _qwen4_layer,
    "Qwen4TextAttention": _qwen4_attention,
}
