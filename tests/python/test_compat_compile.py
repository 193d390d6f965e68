"""The drop-ins under torch.compile(fullgraph=True), and as transformers calls them."""

import enum
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._pytree import tree_leaves, tree_map_only

from octavo.compat import fla, flash_attn, vllm
from support import FP8, raw
from test_compat import Ragged, ints, offsets

Mode = enum.IntEnum("Mode", {"NONE": 0})


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    torch._dynamo.reset()


def flash_attn_calls(r):
    qkv = torch.randn(2, 3, 3, 2, 13)
    rows, cu, caches = qkv.flatten(0, 1), offsets(4, 2), torch.randn(2, 3, 4, 2, 13)

    def calls(qkv, rows, cu, caches, lens, table, slopes):
        q, k, v = qkv.unbind(2)
        cached = partial(flash_attn.flash_attn_with_kvcache, q, caches[0], caches[1])
        return (
            flash_attn.flash_attn_qkvpacked_func(qkv, 0.0, 0.3, True, (1, 0), alibi_slopes=slopes),
            flash_attn.flash_attn_varlen_qkvpacked_func(rows, cu, 4, return_attn_probs=True),
            cached(k, v, cache_seqlens=lens, block_table=table, return_softmax_lse=True),
            cached(cache_seqlens=2),
        )

    return calls, (qkv, rows, cu, caches, ints(2, -1), ints([2, 0], [-1, -1]), torch.rand(2, 2))


def vllm_calls(r):
    def calls(q, k, v, caches, cu_q, cu_k, lens, table, out, scale):
        k_cache, v_cache = caches.unbind()
        slots = torch.arange(3)
        vllm.reshape_and_cache_flash(k, v, k_cache, v_cache, slots, "fp8", scale, scale)
        paged = {"seqused_k": lens, "block_table": table, "k_descale": scale, "v_descale": scale}
        attend = partial(vllm.flash_attn_varlen_func, return_softmax_lse=True)
        first = attend(q, k_cache, v_cache, 6, cu_q, 70, out=out[0], window_size=[3, 0], **paged)
        second = attend(q, k, v, 6, cu_q, 70, cu_k, scheduler_metadata=lens)
        vllm.merge_attn_states(out[1], *first, *second)
        vllm.unified_attention(
            *(q, k_cache, v_cache, out[2], cu_q, 6, lens, 70, 0.25, True, (-1, -1)),
            *(table, 0, None, scale, scale),
            kv_quant_mode=Mode.NONE,
        )
        lists = {"gather_kv_indices": table[:1, :1].expand(len(q), 2) * 0, "fa_version": 4}
        return (
            first,
            second,
            attend(q, k[:, :1], v[:, :1], 6, cu_q, 70, cu_k, lens.clamp(min=1), q, **lists),
        )

    caches, out = torch.stack([r.k_cache, r.v_cache]).to(FP8), torch.zeros(3, *r.q.shape)
    lengths = (r.cu_q, r.cu_k, ints(*r.kv_lens), r.table)
    return calls, (r.q, r.k, r.v, caches, *lengths, out, torch.tensor([0.5]))


def fla_calls(r):
    def calls(q, v, g, beta, cu, state):
        options = {"initial_state": state, "output_final_state": True, "cu_seqlens": cu}
        return (
            fla.chunk_gdn(q, q, v, g=g[..., 0], beta=beta, chunk_size=32, **options),
            fla.fused_recurrent_gdn(q, q, v, output_final_state=True, state_v_first=True),
            fla.chunk_kda(q, q, v, g, beta, use_qk_l2norm_in_kernel=True),
        )

    q, v, g = torch.randn(1, 5, 2, 16), torch.randn(1, 5, 4, 8), -torch.rand(1, 5, 4, 16)
    return calls, (q, v, g, torch.rand(1, 5, 4), offsets(2, 3).long(), torch.randn(2, 4, 16, 8))


@pytest.mark.parametrize("case", [flash_attn_calls, vllm_calls, fla_calls])
def test_a_whole_graph_gives_the_same_bits(case):
    calls, arguments = case(Ragged())

    def outcome(function):
        own = tree_map_only(torch.Tensor, torch.clone, arguments)
        leaves = tree_leaves((function(*own), own))
        return [x if x is None else (x.shape, x.dtype, raw(x)) for x in leaves]

    assert outcome(torch.compile(calls, fullgraph=True, backend="aot_eager")) == outcome(calls)


def test_one_graph_serves_all_lengths_and_still_checks_them():
    def call(x, cu, longest):
        return flash_attn.flash_attn_varlen_func(x, x, x, cu, cu, longest, longest, causal=True)

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend=counter)
    for lengths in ([3, 4], [9, 1, 2], [2, 2, 5, 6]):
        arguments = torch.randn(sum(lengths), 2, 16), offsets(*lengths)
        assert compiled(*arguments, max(lengths)).equal(call(*arguments, max(lengths)))
    with pytest.raises(ValueError, match="max_seqlen_k is 5, but a sequence has 6 keys"):
        compiled(*arguments, 5)
    assert counter.frame_count == 1


def test_a_compiled_call_refuses_an_input_that_requires_grad():
    x = torch.ones(1, 1, 1, 8, requires_grad=True)
    with pytest.raises(ValueError, match="q requires grad"):
        torch.compile(lambda x: flash_attn.flash_attn_func(x, x, x), backend="aot_eager")(x)


@pytest.mark.parametrize("route", ["batch", "packed", "paged"])
def test_as_transformers_calls_them(route, monkeypatch):
    """Its paged step has a row of padding, with no key and a table of -1."""
    hooks = pytest.importorskip("transformers.modeling_flash_attention_utils")
    if route == "paged" and "k_cache" not in hooks._flash_attention_forward.__code__.co_varnames:
        pytest.skip("this version of transformers has no paged route there")
    names = ("func", "varlen_func", "with_kvcache")
    functions = [getattr(flash_attn, f"flash_attn_{name}") for name in names]
    options = tuple(map(hooks._lazy_define_process_function, functions[1:]))
    loaded = (*functions, None, None), options
    monkeypatch.setattr(hooks, "lazy_import_flash_attention", lambda *_: loaded)

    (q, k, v), caches = torch.randn(3, 1, 3, 2, 16), torch.randn(2, 3, 4, 2, 16)
    arguments, expected = {}, flash_attn.flash_attn_func(q, k, v, causal=True)
    if route == "packed":
        arguments = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), offsets(3, 0))
        arguments |= {"max_length_q": 3, "max_length_k": 4}
    elif route == "paged":
        arguments = {"cu_seq_lens_k": offsets(1, 3, 0), "block_table": ints([1], [2], [-1])}
        arguments |= {"k_cache": caches[0], "v_cache": caches[1]}
        keys, values = (
            torch.cat([x[2:, :2], y[:, 1:2]], 1) for x, y in zip(caches, (k, v), strict=True)
        )
        second = flash_attn.flash_attn_func(q[:, 1:2], keys, values)
        expected = torch.cat([v[:, :1], second, torch.zeros_like(second)], 1)
    forward = torch.compile(hooks._flash_attention_forward, fullgraph=True, backend="aot_eager")
    assert forward(q, k, v, None, 3, True, **arguments).equal(expected)
