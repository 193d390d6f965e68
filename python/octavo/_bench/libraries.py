"""Ways of calling other GPU kernel libraries. Each gets the layout that it prefers, ready made."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from octavo._bench import attention, latent, recurrent
from octavo._bench.contenders import Call, Offer, check_close
from octavo._bench.pool import Pool
from octavo._bench.shapes import MlaShape, RecurrentShape, Shape

_FLASHINFER_BACK_ENDS = ("fa2", "fa3")
_FLASHINFER_WORKSPACE_BYTES = 512 << 20
# FlashMLA takes only these pages, and in sparse attention only multiples of this many heads.
_MLA_PAGE = _SPARSE_HEADS = 64


def _integers(values: Any, pool: Pool) -> torch.Tensor:
    return torch.tensor(list(values), dtype=torch.int32, device=pool.device)


def _starts(counts: Any, pool: Pool) -> torch.Tensor:
    return _integers(itertools.accumulate(counts, initial=0), pool)


def _workspace(pool: Pool) -> torch.Tensor:
    return torch.zeros(_FLASHINFER_WORKSPACE_BYTES, dtype=torch.uint8, device=pool.device)


def flash_attention(module: Any, shape: Shape, pool: Pool) -> Iterator[Offer]:
    """FlashAttention-2 or 3, on contiguous keys in bfloat16. Only the second way splits them."""
    batch = len(shape.kv_lens)
    q = attention.queries(shape).unflatten(0, (batch, -1)).to(pool.device)
    layers = pool.layers(batch, shape.kv_lens[0], shape.kv_heads, shape.head_dim)

    def prepare(name: str) -> Call:
        attend = partial(getattr(module, name), q, causal=shape.causal)
        k, v = layers[0]
        out = attend(k, v)
        out = out[0] if isinstance(out, tuple) else out  # Early versions of 3 add the lse.
        attention.check(
            name, shape, out.flatten(0, 1), k[-1].transpose(0, 1), v[-1].transpose(0, 1)
        )
        cycle = itertools.cycle(layers)
        return lambda: attend(*next(cycle))

    for name in ("flash_attn_func", "flash_attn_with_kvcache"):
        yield name, partial(prepare, name)


def flashinfer_attention(module: Any, shape: Shape, pool: Pool) -> Iterator[Offer]:
    """On pages of Octavo's size and format, in order."""
    size, dtype = shape.block_size, torch.float8_e4m3fn if shape.fp8 else torch.bfloat16
    counts = [-(-keys // size) for keys in shape.kv_lens]
    layers = pool.layers(sum(counts), shape.kv_heads, size, shape.head_dim, dtype=dtype)
    q = attention.queries(shape).to(pool.device)
    in_last_page = _integers(((keys - 1) % size + 1 for keys in shape.kv_lens), pool)
    table = _starts(counts, pool), _integers(range(sum(counts)), pool), in_last_page
    sizes = shape.q_heads, shape.kv_heads, shape.head_dim, size
    types = {"q_data_type": q.dtype, "kv_data_type": dtype}

    def checked(wrapper: Any) -> Call:
        k, v = (cache[-counts[-1] :].transpose(0, 1).flatten(1, 2) for cache in layers[0])
        attention.check("FlashInfer", shape, wrapper.run(q, layers[0]), k, v)
        cycle = itertools.cycle(layers)
        return lambda: wrapper.run(q, next(cycle))

    def prefill(back_end: str) -> Call:
        kind = module.BatchPrefillWithPagedKVCacheWrapper
        wrapper = kind(_workspace(pool), "HND", backend=back_end)
        wrapper.plan(_starts(shape.query_lens, pool), *table, *sizes, causal=shape.causal, **types)
        return checked(wrapper)

    def decode(tensor_cores: bool) -> Call:
        kind = module.BatchDecodeWithPagedKVCacheWrapper
        wrapper = kind(_workspace(pool), "HND", use_tensor_cores=tensor_cores)
        wrapper.plan(*table, *sizes, **types)
        return checked(wrapper)

    for back_end in _FLASHINFER_BACK_ENDS:
        yield f"prefill, {back_end}", partial(prefill, back_end)
    if max(shape.query_lens) == 1:
        yield "decode", partial(decode, False)
        yield "decode, tensor cores", partial(decode, True)


def _mla_layers(shape: MlaShape, pool: Pool) -> tuple[list[torch.Tensor], int]:
    """The layers, and the pages of each sequence."""
    pages = shape.context // _MLA_PAGE
    return pool.arrays(shape.batch * pages, _MLA_PAGE, shape.head_dim), pages


def flashinfer_mla(module: Any, shape: MlaShape, pool: Pool) -> Iterator[Offer]:
    layers, pages = _mla_layers(shape, pool)
    widths = shape.v_dim, shape.head_dim - shape.v_dim
    q = [
        part.contiguous()
        for part in latent.query(shape).to(pool.device).split_with_sizes(widths, -1)
    ]

    def prepare(back_end: str) -> Call:
        wrapper = module.BatchMLAPagedAttentionWrapper(_workspace(pool), backend=back_end)
        wrapper.plan(
            _starts([1] * shape.batch, pool),
            _starts([pages] * shape.batch, pool),
            _integers(range(shape.batch * pages), pool),
            _integers([shape.context] * shape.batch, pool),
            shape.heads,
            *widths,
            _MLA_PAGE,
            causal=False,
            sm_scale=latent.SCALE,
            q_data_type=torch.bfloat16,
            kv_data_type=torch.bfloat16,
        )
        caches = [layer.split_with_sizes(widths, -1) for layer in layers]
        latent.check_mla("FlashInfer", shape, wrapper.run(*q, *caches[0]), layers[0][-pages:], None)
        cycle = itertools.cycle(caches)
        return lambda: wrapper.run(*q, *next(cycle))

    if shape.topk is None:
        for back_end in _FLASHINFER_BACK_ENDS:
            yield f"MLA, {back_end}", partial(prepare, back_end)


def flash_mla(module: Any, shape: MlaShape, pool: Pool) -> Iterator[Offer]:
    layers, pages = _mla_layers(shape, pool)
    q, layer = latent.query(shape).to(pool.device), itertools.cycle(layers)

    def dense() -> Call:
        lengths = _integers([shape.context] * shape.batch, pool)
        table = _integers(range(shape.batch * pages), pool).view(shape.batch, pages)
        step = table, lengths, shape.v_dim, *module.get_mla_metadata(lengths, shape.heads, 1)

        def attend(cache: torch.Tensor) -> Any:
            arrays = q[:, None], cache[:, :, None]
            return module.flash_mla_with_kvcache(*arrays, *step, softmax_scale=latent.SCALE)[0]

        latent.check_mla("FlashMLA", shape, attend(layers[0])[:, 0], layers[0][-pages:], None)
        return lambda: attend(next(layer))

    def sparse() -> Call:
        padded = torch.nn.functional.pad(q, (0, 0, 0, -shape.heads % _SPARSE_HEADS))
        lists = latent.lists(shape, pool)
        slots = itertools.cycle([latent.slots(shape, keys)[:, None] for keys in lists])

        def attend(cache: torch.Tensor) -> Any:
            keys = cache.view(-1, 1, shape.head_dim)
            return module.flash_mla_sparse_fwd(padded, keys, next(slots), latent.SCALE)[0]

        out = attend(layers[0])[:, : shape.heads]
        latent.check_mla("FlashMLA", shape, out, layers[0][-pages:], lists[0])
        return lambda: attend(next(layer))

    yield ("dense", dense) if shape.topk is None else ("sparse", sparse)


def fla(module: Any, shape: RecurrentShape, pool: Pool) -> Iterator[Offer]:
    """The gated delta rule, checked against transformers' code. Old versions need equal heads."""

    def prepare(name: str, repeats: int) -> Call:
        layer, states = recurrent.layer_of(shape, pool.device), recurrent.states_of(shape, pool)
        q, k, v, g, beta = (x.unflatten(0, (shape.batch, -1)).contiguous() for x in layer.inputs)
        q, k = (x.repeat_interleave(repeats, 2) for x in (q, k))
        options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
        rule = partial(getattr(module, name), q, k, v, g=g, beta=beta, **options)
        expected = layer.peer(states[0].clone()).double()
        check_close(name, shape, rule(initial_state=states[0])[0], expected)
        state = itertools.cycle(states)
        return lambda: rule(initial_state=next(state))

    if not (shape.mamba2 or shape.kda):
        name = f"{'fused_recurrent' if shape.queries == 1 else 'chunk'}_gated_delta_rule"
        yield name, partial(prepare, name, 1)
        yield f"{name}, repeated heads", partial(prepare, name, shape.state[0] // shape.groups)
