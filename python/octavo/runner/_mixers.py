"""Where transformers' models call Octavo.

Ordinary attention goes through transformers' own interface. Latent attention and recurrent layers
have none, so their ``forward`` is replaced by one that uses the same projections and norms. Each
takes its operations from the front of ``octavo_layers``, in the order that `_specs` lists them.
"""

import sys
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus
from transformers import AttentionInterface

Calls = deque[Callable[..., Tensor]]
Angles = tuple[Tensor, Tensor]

# No mask function is registered under this name, so transformers builds no mask.
IMPLEMENTATION = "octavo_runner"


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    octavo_layers: Calls,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Take [1, heads, tokens, dim] from the model, and give back [1, tokens, heads, dim]."""
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    sinks = None if s_aux is None else s_aux.float()
    out = octavo_layers.popleft()(q, k, v, sinks, scaling, sliding_window, softcap)
    return out[None].to(query.dtype), None


AttentionInterface.register(IMPLEMENTATION, _attend)


def _rotate(self: Any, q: Tensor, k: Tensor, angles: Angles, interleaved: bool) -> list[Tensor]:
    """The model's own RoPE, on [tokens, heads, dim] and one [tokens, dim] key."""
    source = sys.modules[type(self).__module__]
    rope = source.apply_rotary_pos_emb_interleave if interleaved else source.apply_rotary_pos_emb
    q, k = rope(q[None], k[None, :, None], *angles, unsqueeze_dim=2)
    return [q[0], k[0, :, 0]]


def _index_inputs(self: Any, x: Tensor, q_latent: Tensor, angles: Angles) -> list[Tensor]:
    """The indexer's q, k and weights. Its positive factors change no ranking, and are left out."""
    rope = self.qk_rope_head_dim
    q = self.wq_b(q_latent).unflatten(1, (self.n_heads, self.head_dim))
    k = self.k_norm(self.wk(x))
    interleaved = self.config.model_type == "glm_moe_dsa"
    q_rope, k_rope = _rotate(self, q[..., :rope], k[..., :rope], angles, interleaved)
    return [
        torch.cat([q_rope, q[..., rope:]], -1),
        torch.cat([k_rope, k[..., rope:]], -1),
        self.weights_proj(x.to(self.weights_proj.weight.dtype)).float(),
    ]


def _by_head(x: Tensor, weight: Tensor) -> Tensor:
    """[tokens, heads, n] times [heads, n, m]."""
    return torch.bmm(x.transpose(0, 1), weight).transpose(0, 1)


def _latent_attention(
    self: Any,
    hidden_states: Tensor,
    position_embeddings: Angles | None = None,
    *,
    octavo_layers: Calls,
    prev_topk_indices: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor | None, ...]:
    """The absorbed form: ``kv_b_proj`` acts on queries and results, and never on the cache."""
    x = hidden_states[0]
    nope, rope = self.qk_nope_head_dim, self.qk_rope_head_dim
    if self.q_lora_rank is None:
        q = self.q_proj(x)
    else:
        q_latent = self.q_a_layernorm(self.q_a_proj(x))
        q = self.q_b_proj(q_latent)
    q_nope, q_rope = q.unflatten(1, (self.num_heads, -1)).split([nope, rope], -1)
    latent, k_rope = self.kv_a_proj_with_mqa(x).split([self.kv_lora_rank, rope], -1)
    if position_embeddings is not None:  # Kimi Linear has no RoPE.
        interleaved = self.config.model_type != "deepseek_v3" or self.config.rope_interleave
        q_rope, k_rope = _rotate(self, q_rope, k_rope, position_embeddings, interleaved)

    def per_head() -> Any:
        return self.kv_b_proj.weight.unflatten(0, (self.num_heads, -1))

    q = torch.cat([_by_head(q_nope, per_head()[:, :nope]), q_rope], -1)
    kv = torch.cat([self.kv_a_layernorm(latent), k_rope], -1)
    indices = prev_topk_indices
    if position_embeddings is not None and getattr(self, "indexer", None) is not None:
        inputs = _index_inputs(self.indexer, x, q_latent, position_embeddings)
        indices = octavo_layers.popleft()(*inputs)
    out = octavo_layers.popleft()(q, kv, indices, self.scaling).to(x.dtype)
    out = self.o_proj(_by_head(out, per_head()[:, nope:].mT).flatten(1))[None]
    # GLM's layers hand their indices on, to those that have no indexer.
    return (out, None, indices) if self.config.model_type == "glm_moe_dsa" else (out, None)


def _gated_delta(self: Any, qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, calls: Calls) -> Tensor:
    g = -self.A_log.float().exp() * softplus(a.float() + self.dt_bias)
    beta = b.sigmoid().float()
    qkv = calls.popleft()(qkv, self.conv1d.weight[:, 0], self.conv1d.bias)
    out = calls.popleft()(qkv, g, beta)
    out = self.norm(out.flatten(0, 1), z.reshape(-1, self.head_v_dim))
    result: Tensor = self.out_proj(out.view(1, len(qkv), -1))
    return result


def _qwen3_next(self: Any, hidden_states: Tensor, *, octavo_layers: Calls, **_: Any) -> Tensor:
    projected = self.in_proj_qkvz(hidden_states), self.in_proj_ba(hidden_states)
    q, k, v, z, b, a = (x[0].flatten(1) for x in self.fix_query_key_value_ordering(*projected))
    return _gated_delta(self, torch.cat([q, k, v], 1), z, b, a, octavo_layers)


def _qwen3_5(self: Any, hidden_states: Tensor, *, octavo_layers: Calls, **_: Any) -> Tensor:
    projections = self.in_proj_qkv, self.in_proj_z, self.in_proj_b, self.in_proj_a
    qkv, z, b, a = (project(hidden_states[0]) for project in projections)
    return _gated_delta(self, qkv, z, b, a, octavo_layers)


def _kimi_delta(self: Any, hidden_states: Tensor, *, octavo_layers: Calls, **_: Any) -> Any:
    """KDA: the gated delta rule with a decay for each key channel."""
    x, forget, heads = hidden_states[0], self.forget_gate, (self.num_heads, self.head_dim)
    a = forget.f_b_proj(forget.f_a_proj(x)).float() + forget.dt_bias
    g = -forget.A_log.float().exp().view(-1, 1) * softplus(a).unflatten(1, heads)
    beta = self.b_proj(x).sigmoid().float()
    qkv = torch.cat([self.q_proj(x), self.k_proj(x), self.v_proj(x)], 1)
    qkv = octavo_layers.popleft()(qkv, self.conv1d.weight[:, 0], self.conv1d.bias)
    out = octavo_layers.popleft()(qkv, g, beta)
    gate = self.g_b_proj(self.g_a_proj(x)).unflatten(1, heads)
    return self.o_proj(self.o_norm(out, gate).flatten(1))[None]


def _mamba2(self: Any, hidden_states: Tensor, *, octavo_layers: Calls, **_: Any) -> Tensor:
    sizes = [self.intermediate_size, self.conv_dim, self.num_heads]
    gate, xbc, dt = self.in_proj(hidden_states[0]).split(sizes, 1)
    dt = softplus(dt.float() + self.dt_bias).clamp(*self.time_step_limit or (0, None))
    a, d = -self.A_log.float().exp(), self.D.float()
    xbc = octavo_layers.popleft()(xbc, self.conv1d.weight[:, 0], self.conv1d.bias)
    out = octavo_layers.popleft()(xbc, dt, a, d)
    result: Tensor = self.out_proj(self.norm(out.flatten(1), gate).to(gate.dtype))[None]
    return result


def _short_convolution(self: Any, calls: Calls, hidden_states: Tensor, **_: Any) -> Any:
    before, after, x = self.in_proj(hidden_states[0]).chunk(3, 1)
    x = calls.popleft()(before * x, self.conv.weight[:, 0], self.conv.bias)
    return self.out_proj(after * x)[None]


def _lfm2_layer(self: Any, *args: Any, **kwargs: Any) -> Any:
    """Not every release of transformers hands the keywords on to the convolution."""
    if not self.is_attention_layer:
        self.conv.forward = partial(_short_convolution, self.conv, kwargs["octavo_layers"])
    return type(self).forward(self, *args, **kwargs)


FORWARDS: dict[str, Callable[..., Any]] = {
    "BambaMixer": _mamba2,
    "DeepseekV3Attention": _latent_attention,
    "DeepseekV32Attention": _latent_attention,
    "GlmMoeDsaAttention": _latent_attention,
    "GraniteMoeHybridMambaLayer": _mamba2,
    "KimiLinearAttention": _latent_attention,
    "KimiLinearDeltaAttention": _kimi_delta,
    "Lfm2DecoderLayer": _lfm2_layer,
    "Lfm2MoeDecoderLayer": _lfm2_layer,
    "NemotronHMamba2Mixer": _mamba2,
    "Qwen3NextGatedDeltaNet": _qwen3_next,
    "Qwen3_5GatedDeltaNet": _qwen3_5,
    "Qwen3_5MoeGatedDeltaNet": _qwen3_5,
    "Qwen4ExpTextGatedDeltaNet": _qwen3_5,
    "Qwen4MoeTextGatedDeltaNet": _qwen3_5,
    "Qwen4TextGatedDeltaNet": _qwen3_5,
}
