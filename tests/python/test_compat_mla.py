"""FlashMLA's drop-in: DeepSeek V4's records, the dense prefill, `out`, and torch.compile."""

import math

import pytest
import torch
from torch.testing import assert_close

import formats
from octavo.compat import flash_mla
from support import raw

SINKS = torch.tensor([0.5, -math.inf, math.inf])


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def records(kv_format, blocks, block_size):
    """A cache as FlashMLA takes it, and its [slots, 512] values."""
    held, values = getattr(formats, kv_format)(normal(blocks, block_size, 512))
    return formats.into_pages(held, kv_format).view(formats.FP8)[:, :, None], values.flatten(0, 1)


def decode_arguments(kv_format="fp8_ds_v4_mla", extra_topk=3):
    (cache, own), (extra_cache, extra) = records(kv_format, 3, 4), records(kv_format, 4, 2)
    random = torch.Generator().manual_seed(0)
    return {
        "q": normal(2, 2, 3, 512),
        "k_cache": cache,
        **dict.fromkeys(("block_table", "cache_seqlens")),
        "head_dim_v": 512,
        "tile_scheduler_metadata": flash_mla.get_mla_metadata()[0],
        "is_fp8_kvcache": True,
        "indices": torch.randint(-1, 12, (2, 2, 6), generator=random),
        "attn_sink": SINKS,
        "extra_k_cache": extra_cache,
        "extra_indices_in_kvcache": torch.randint(-1, 8, (2, 2, extra_topk), generator=random),
        "topk_length": torch.tensor([4, 6]),
    }, (own, extra)


@pytest.mark.parametrize("extra_topk", [3, 4100])
@pytest.mark.parametrize("kv_format", formats.SCALE_BYTES)
def test_sparse_decode_over_v4s_records(kv_format, extra_topk, monkeypatch):
    arguments, (own, extra) = decode_arguments(kv_format, extra_topk)
    if extra_topk <= 4096:
        monkeypatch.delattr("octavo.merge_states")  # It is one softmax.
    out, lse = flash_mla.flash_mla_with_kvcache(**arguments, enable_batch_invariant=True)
    for seq, token in ((0, 0), (0, 1), (1, 0), (1, 1)):
        slots = arguments["indices"][seq, token, : arguments["topk_length"][seq]]
        more = arguments["extra_indices_in_kvcache"][seq, token]
        keys = torch.cat([own[slots[slots >= 0]], extra[more[more >= 0]]])
        scores = arguments["q"][seq, token].double() @ keys.T / 512**0.5
        expected = scores.logsumexp(1)
        share = (expected - SINKS).sigmoid()[:, None]
        assert_close(lse[seq, :, token], expected.float(), atol=1e-5, rtol=1e-5)
        assert_close(
            out[seq, token], (scores.softmax(1) @ keys * share).float(), atol=1e-5, rtol=1e-5
        )


def test_v41s_record_with_scales_after_each_row_is_read_as_pages_of_one_token():
    held, values = formats.fp8_ds_v41_mla(normal(2, 4, 1, 512))
    arguments = torch.zeros(1, 1, 1, 512), held.view(-1, 1, 1, 528), None, None, 512, None
    indices = torch.tensor([[[6]]])
    out, _ = flash_mla.flash_mla_with_kvcache(*arguments, is_fp8_kvcache=True, indices=indices)
    assert torch.equal(out[0, 0], values[1, 2].float())


def test_both_caches_must_have_one_record():
    arguments = decode_arguments()[0] | {"extra_k_cache": records("fp8_ds_v41_mla", 4, 2)[0]}
    with pytest.raises(ValueError, match="extra_k_cache has another record than k_cache"):
        flash_mla.flash_mla_with_kvcache(**arguments)


def prefill_arguments():
    indices = torch.tensor([[[0, 9, 3]], [[-1, 2, 1]]])
    return {
        "q": normal(2, 3, 24),
        "kv": normal(4, 1, 24),
        "indices": indices,
        "sm_scale": 0.2,
        "d_v": 16,
    }


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (flash_mla.flash_mla_with_kvcache, lambda: decode_arguments()[0]),
        (flash_mla.flash_mla_sparse_fwd, prefill_arguments),
    ],
)
def test_out_is_filled_and_returned(function, arguments):
    expected = function(**arguments())[0]
    out = torch.zeros_like(expected)
    with pytest.raises(ValueError, match="out has shape"):
        function(**arguments(), out=out[:1])
    with pytest.raises(TypeError, match=r"out is torch\.float64, but must be torch\.float32"):
        function(**arguments(), out=out.double())
    assert not out.any()
    assert function(**arguments(), out=out)[0] is out
    assert raw(out) == raw(expected)


CU_Q, CU_KV = torch.tensor([0, 2, 5]), torch.tensor([0, 4, 7])


@pytest.mark.parametrize("causal", [False, True])
def test_dense_prefill(causal):
    q, kv = normal(5, 4, 24), normal(7, 2, 40)
    k, v = kv.split([24, 16], 2)
    out, lse = flash_mla.flash_attn_varlen_func(q, k, v, CU_Q, CU_KV, 3, 4, causal=causal)
    assert (lse.shape, lse.stride(0)) == ((5, 4), 1)
    for rows, keys in ((slice(2), slice(4)), (slice(2, 5), slice(4, 7))):
        own_k, own_v = (x[keys].double().repeat_interleave(2, 1).transpose(0, 1) for x in (k, v))
        scores = q[rows].double().transpose(0, 1) @ own_k.mT / 24**0.5
        if causal:
            later = torch.ones(scores.shape[1:]).triu(scores.shape[2] - scores.shape[1] + 1)
            scores.masked_fill_(later.bool(), -math.inf)
        assert_close(out[rows], (scores.softmax(2) @ own_v).transpose(0, 1).float())
        assert_close(lse[rows], scores.logsumexp(2).T.float())
    packed = flash_mla.flash_attn_varlen_kvpacked_func(q, kv, CU_Q, CU_KV, 3, 4, 24, causal=causal)
    assert_close(packed, (out, lse), rtol=0, atol=0)


def test_packed_queries_keys_and_values():
    qkv, options = normal(5, 2, 64), {"softmax_scale": 0.3, "causal": True}
    parts = qkv.split([24, 24, 16], 2)
    expected = flash_mla.flash_attn_varlen_func(*parts, CU_Q, CU_Q, 3, 3, **options)
    found = flash_mla.flash_attn_varlen_qkvpacked_func(qkv, CU_Q, 3, 24, **options)
    assert_close(found, expected, rtol=0, atol=0)
    with pytest.raises(ValueError, match="head_dim_qk is 32, but must leave a value in qkv's 64"):
        flash_mla.flash_attn_varlen_qkvpacked_func(qkv, CU_Q, 3, 32)
    with pytest.raises(ValueError, match=r"dropout_p is 0\.1"):
        flash_mla.flash_attn_varlen_qkvpacked_func(qkv, CU_Q, 3, 24, 0.1)


@pytest.mark.slow
def test_every_function_compiles_into_one_graph():
    decode, prefill, qkv = decode_arguments()[0], prefill_arguments(), normal(5, 2, 64)

    def step(out):
        results = [
            *flash_mla.flash_mla_with_kvcache(**decode, out=out),
            *flash_mla.flash_mla_sparse_fwd(**prefill, attn_sink=SINKS),
            *flash_mla.flash_attn_varlen_qkvpacked_func(qkv, CU_Q, 3, 24, causal=True),
        ]
        return [result.clone() for result in results]

    outs = torch.zeros(2, 2, 2, 3, 512)
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    assert_close(compiled(outs[0]), step(outs[1]), rtol=0, atol=0, check_stride=True)
    assert outs[0].any()
    assert raw(outs[0]) == raw(outs[1])
