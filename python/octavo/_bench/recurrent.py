"""The contenders for the recurrent layers. The peer is transformers' torch code for the layer."""

import importlib
import inspect
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

import octavo
from octavo._bench.contenders import Call, Offer, bind, check_close, seeded
from octavo._bench.pool import Pool
from octavo._bench.probes import Footprint
from octavo._bench.shapes import RecurrentShape

_MAMBA2_CHUNK = 256


@dataclass(frozen=True)
class Layer:
    spec: Any
    inputs: tuple[torch.Tensor, ...]
    peer: Callable[[torch.Tensor], torch.Tensor]  # From the states to the output.
    options: dict[str, torch.Tensor] = field(default_factory=dict)


def _random(device: torch.device, seed: int, *sizes: int) -> torch.Tensor:
    return torch.rand(sizes, generator=seeded(seed)).to(device)


def _projection(
    shape: RecurrentShape, device: torch.device, *sizes: tuple[int, int]
) -> list[torch.Tensor]:
    """Slices of one array, each [tokens, heads, dim], as a model makes them."""
    widths = [heads * dim for heads, dim in sizes]
    whole = torch.randn(shape.tokens, sum(widths), generator=seeded(1)).to(device, torch.bfloat16)
    return [x.unflatten(1, size) for x, size in zip(whole.split(widths, 1), sizes, strict=True)]


def _torch_delta_rule(shape: RecurrentShape) -> Any:
    form = "recurrent" if shape.queries == 1 else "chunk"
    model, name = "qwen3_next", f"torch_{form}_gated_delta_rule"
    if shape.kda:
        # Its chunked form holds a decay for each pair of tokens and each channel, and is slower.
        model, name = "kimi_linear", "recurrent_kimi_delta_attention"
    source = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
    # Unwrapped, this is torch code even where fla is installed.
    return inspect.unwrap(getattr(source, name))


def _gated_delta(shape: RecurrentShape, device: torch.device) -> Layer:
    heads, k_dim, v_dim = shape.state
    q, k, v = _projection(
        shape, device, (shape.groups, k_dim), (shape.groups, k_dim), (heads, v_dim)
    )
    gates = _random(device, 2, 2, shape.tokens, heads)
    g = -_random(device, 3, shape.tokens, heads, k_dim) if shape.kda else -gates[0]
    inputs = q, k, v, g, gates[1].bfloat16()
    repeated = (x.repeat_interleave(heads // shape.groups, 1) for x in (q, k))
    batched = [x.unflatten(0, (shape.batch, -1)) for x in (*repeated, *inputs[2:])]
    rule = _torch_delta_rule(shape)
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    spec = octavo.GatedDeltaSpec(shape.groups, heads, k_dim, v_dim, "bfloat16", normalize_qk=True)
    return Layer(spec, inputs, lambda state: rule(*batched, initial_state=state, **options)[0])


def _mamba2(shape: RecurrentShape, device: torch.device) -> Layer:
    from transformers.models.bamba import modeling_bamba as source

    heads, dim, size = shape.state
    x, b, c = _projection(shape, device, (heads, dim), (shape.groups, size), (shape.groups, size))
    dt = _random(device, 2, shape.tokens, heads).bfloat16()
    a, d = -_random(device, 3, heads), _random(device, 4, heads)
    update, scan = map(
        inspect.unwrap, (source.mamba2_selective_state_update, source.mamba2_chunk_scan)
    )

    def peer(state: torch.Tensor) -> Any:
        if shape.queries == 1:
            steps, skip = dt[..., None].expand(-1, -1, dim), d[:, None].expand(-1, dim)
            return update(state, x, steps, a[:, None, None].expand(shape.state), b, c, skip)
        xs, dts, bs, cs = (t.unflatten(0, (shape.batch, -1)) for t in (x, dt, b, c))
        return scan(
            xs, dts, a, bs, cs, _MAMBA2_CHUNK, D=d, initial_states=state, return_final_states=True
        )[0]

    spec = octavo.Mamba2Spec(heads, shape.groups, dim, size, "bfloat16")
    return Layer(spec, (x, dt, a, b, c), peer, {"D": d})


def layer_of(shape: RecurrentShape, device: torch.device) -> Layer:
    from transformers import logging

    logging.set_verbosity_error()  # It would say that its GPU kernels are missing.
    return (_mamba2 if shape.mamba2 else _gated_delta)(shape, device)


def states_of(shape: RecurrentShape, pool: Pool) -> list[torch.Tensor]:
    return pool.states.arrays(shape.batch, *shape.state, dtype=torch.float32)


def octavo_recurrent(shape: RecurrentShape, pool: Pool) -> Call:
    layer, states = layer_of(shape, pool.device), states_of(shape, pool)
    plan = octavo.Plan(
        layer.spec,
        num_slots=shape.batch,
        max_tokens=shape.tokens,
        max_seqs=shape.batch,
        device=pool.device,
    )
    batch = octavo.Batch([shape.queries] * shape.batch, state_slots=range(shape.batch))
    binding = bind(plan, batch, pool.device)
    expected = layer.peer(states[0].clone())
    out = binding.run(*layer.inputs, states[0], **layer.options)
    check_close("octavo", shape, out, expected.reshape(out.shape).double())
    state = itertools.cycle(states)
    return lambda: binding.run(*layer.inputs, next(state), out=out, **layer.options)


def footprint(shape: RecurrentShape) -> Footprint:
    """A piece is a quarter of a head's state, so that as many threads can work as in the kernel."""
    head_bytes = shape.bytes // shape.batch // shape.state[0]
    return Footprint.whole(shape.bytes, head_bytes // 4, updated=True)


def torch_recurrent(shape: RecurrentShape, pool: Pool) -> dict[str, Call]:
    peer, state = layer_of(shape, pool.device).peer, itertools.cycle(states_of(shape, pool))
    return {"transformers": lambda: peer(next(state))}


def torch_recurrent_on_gpu(shape: RecurrentShape, pool: Pool) -> Iterator[Offer]:
    yield "transformers", lambda: torch_recurrent(shape, pool)["transformers"]
