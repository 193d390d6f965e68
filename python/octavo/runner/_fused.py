"""A Llama-like model's step in one call, with the bits that its modules give under `_invariant`.

A step of a small model reads its weights in a few milliseconds, and leaves the processor's caches
cold. Python would take as long again to call its modules one by one.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from octavo import _core
from octavo.runner._families import family_of, list_layers
from octavo.runner._invariant import ACTIVATIONS, epsilon
from octavo.runner._layers import BoundLayer, Layer
from octavo.runner._settings import Settings


class _NotFusable(Exception):
    """The family has no fused step, or a module or a weight is not the stock one."""


class FusedModel:
    """Borrows a twin's weights. Its embedding and its rotary module still run as they are."""

    def __init__(self, model: Any, settings: Settings) -> None:
        family = family_of(model.config)
        _require(family.fused and type(model).__name__ == f"{family.prefix}ForCausalLM")
        self._family, self._is_gemma = family.prefix, family.norm == "gemma"
        self._dtype, self._base = model.dtype, model.model
        self._softcap = model.config.final_logit_softcapping if self._is_gemma else None
        self._weight(self._base.embed_tokens.weight)
        self._decoder = _core._Decoder(
            self._norm(self._base.norm), self._projection(model.lm_head), self._is_gemma
        )
        count = model.config.num_hidden_layers
        for module, layer in zip(self._base.layers, list_layers(model, settings), strict=False):
            self._check_attention(module.self_attn, layer)
            self._add(module)
        # For each layer, the last arguments of the rotary module. Gemma 3 has two rotations.
        self._rotations: list[tuple[str, ...]] = [()] * count
        if self._family == "Gemma3":
            self._rotations = [(kind,) for kind in model.config.layer_types[:count]]

    def __call__(
        self, tokens: Tensor, positions: Tensor, kept: Tensor, layers: Sequence[BoundLayer]
    ) -> Tensor:
        x = self._base.embed_tokens(tokens)
        angles = {
            rotation: [each[0] for each in self._base.rotary_emb(x, positions[None], *rotation)]
            for rotation in set(self._rotations)
        }
        steps: list[Any] = [
            (layer.binding, *layer.storage, *angles[rotation])
            for layer, rotation in zip(layers, self._rotations, strict=True)
        ]
        logits: Tensor = self._decoder.run(x, kept, steps)
        if self._softcap is not None:
            logits = _core._activate(logits / self._softcap, "tanh") * self._softcap
        return logits

    def _check_attention(self, attention: Any, layer: Layer) -> None:
        """The cache's layer follows the configuration, which a module may contradict."""
        window = layer.window if self._family == "Mistral" else None
        _require(getattr(attention, "sliding_window", window) == layer.window)
        if self._family == "Gemma2":
            _require((attention.attn_logit_softcapping is None) == (layer.spec.softcap is None))
        _require(layer.dtype == self._dtype)

    def _add(self, layer: Any) -> None:
        attention, mlp, norm, projection = layer.self_attn, layer.mlp, self._norm, self._projection
        for module, kind in ((layer, "DecoderLayer"), (attention, "Attention"), (mlp, "MLP")):
            _require(type(module).__name__ == self._family + kind)
        _require(type(mlp.act_fn) in ACTIVATIONS)
        has_head_norms = self._family in ("Qwen3", "Gemma3")
        # Gemma's post_attention_layernorm ends attention's branch, and Llama's starts the MLP's.
        gemma, middle = self._is_gemma, norm(layer.post_attention_layernorm)
        self._decoder.add_layer(
            attention_in=norm(layer.input_layernorm),
            q=projection(attention.q_proj),
            k=projection(attention.k_proj),
            v=projection(attention.v_proj),
            q_norm=norm(attention.q_norm) if has_head_norms else None,
            k_norm=norm(attention.k_norm) if has_head_norms else None,
            scale=attention.scaling,
            o=projection(attention.o_proj),
            attention_out=middle if gemma else None,
            mlp_in=norm(layer.pre_feedforward_layernorm) if gemma else middle,
            gate=projection(mlp.gate_proj),
            up=projection(mlp.up_proj),
            activation=ACTIVATIONS[type(mlp.act_fn)],
            down=projection(mlp.down_proj),
            mlp_out=norm(layer.post_feedforward_layernorm) if gemma else None,
        )

    def _norm(self, module: Any) -> tuple[Tensor, float]:
        _require(type(module).__name__ == f"{self._family}RMSNorm")
        return self._weight(module.weight), epsilon(module, self._is_gemma)

    def _projection(self, module: Any) -> tuple[Tensor, Tensor | None]:
        _require(type(module) is nn.Linear)
        bias = module.bias
        return self._weight(module.weight), None if bias is None else self._weight(bias)

    def _weight(self, weight: Tensor) -> Tensor:
        _require(weight.dtype == self._dtype and weight.stride(-1) == 1)
        return weight.detach()


def _require(condition: bool) -> None:
    if not condition:
        raise _NotFusable


def fuse(model: Any, settings: Settings) -> FusedModel | None:
    """For a twin on the CPU that has no `obstacle`. None if its own modules must run."""
    try:
        return FusedModel(model, settings)
    except _NotFusable:
        return None
