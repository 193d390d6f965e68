"""The drop-ins, against upstream's documented rules written out in float64."""

import math
from functools import partial

import pytest
import torch
from torch.testing import assert_close

import formats
import octavo
from octavo.compat import fla, flash_attn, flash_mla, vllm
from support import FP8, WILD_PAGE, raw

CLOSE = {"rtol": 0, "atol": 2e-5, "check_dtype": False}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def offsets(*lengths):
    return ints(0, *lengths).cumsum(0, dtype=torch.int32)


def plain(
    q, k, v, causal=False, window_size=(-1, -1), softcap=0, slopes=None, sinks=None, see=None
):
    """One sequence: out, and lse as [heads, tokens] with +inf for an empty row."""
    k, v = (x.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * q.shape[2] ** -0.5
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
    if slopes is not None:
        scores -= slopes[:, None, None] * ahead.abs()
    left, right = (math.inf if side < 0 else side for side in window_size)
    see = (-left <= ahead) & (ahead <= (0 if causal else right)) if see is None else see
    scores = scores.masked_fill(~see, -math.inf)
    lse = scores.logsumexp(2) if sinks is None else scores.logsumexp(2).logaddexp(sinks[:, None])
    lse = lse.masked_fill(lse.isneginf(), math.inf)
    return torch.einsum("hqk,khd->qhd", (scores - lse[..., None]).exp(), v), lse


def packed(*results):
    outs, lses = zip(*results, strict=True)
    return torch.cat(outs), torch.cat(lses, 1)


def paged(sequences, block_size=4):
    """Shuffled pages, with NaN and wild ids wherever no key is."""
    counts = [-(-len(rows) // block_size) for rows in sequences]
    cache = torch.full((sum(counts) + 1, block_size, *sequences[0].shape[1:]), math.nan)
    table = torch.full((len(counts), max(counts) + 1), WILD_PAGE, dtype=torch.int32)
    order = torch.randperm(sum(counts), generator=torch.Generator().manual_seed(0))
    for row, pages, rows in zip(table, order.split(counts), sequences, strict=True):
        row[: len(pages)] = pages
        places = torch.arange(len(rows))
        cache[pages[places // block_size], places % block_size] = rows
    return cache, table


@pytest.mark.parametrize(
    ("queries", "keys", "dim", "options"),
    [
        (5, 9, 16, {}),
        (9, 5, 16, {"causal": True}),
        (5, 9, 13, {"window_size": (2, 1), "softcap": 1.5}),
        (5, 9, 16, {"window_size": (-1, 1)}),
        (5, 9, 16, {"window_size": (3, 3), "causal": True}),
        (9, 3, 16, {"window_size": (1, 2)}),
        (5, 9, 16, {"window_size": (2**31 - 1, 2**31 - 1)}),
        (3, 0, 16, {}),
    ],
)
@pytest.mark.parametrize("slope_rows", [(), (2,)])
def test_flash_attn_func(queries, keys, dim, options, slope_rows):
    q, (k, v) = torch.randn(2, queries, 4, dim), torch.randn(2, 2, keys, 2, dim)
    slopes = torch.rand(*slope_rows, 4)
    out, lse, _ = flash_attn.flash_attn_func(
        q, k, v, alibi_slopes=slopes, return_attn_probs=True, **options
    )
    for i in range(2):
        expected = plain(q[i], k[i], v[i], slopes=slopes.expand(2, 4)[i], **options)
        assert_close((out[i], lse[i]), expected, **CLOSE)


class Ragged:
    """Sequences with no query, with no key, and with more queries than keys."""

    query_lens, kv_lens = (3, 0, 2, 6, 1), (7, 4, 0, 5, 70)

    def __init__(self):
        self.q = torch.randn(sum(self.query_lens), 4, 16)
        self.k, self.v = torch.randn(2, sum(self.kv_lens), 2, 16)
        self.cu_q, self.cu_k = offsets(*self.query_lens), offsets(*self.kv_lens)
        (self.k_cache, self.table), (self.v_cache, _) = (
            paged(x.split(self.kv_lens)) for x in (self.k, self.v)
        )

    def sequences(self):
        parts = (
            self.q.split(self.query_lens),
            self.k.split(self.kv_lens),
            self.v.split(self.kv_lens),
        )
        return zip(*parts, strict=True)

    def plain(self, **options):
        return packed(*(plain(*own, **options) for own in self.sequences()))

    def vllm(self, **options):
        arguments = {"seqused_k": ints(*self.kv_lens), "block_table": self.table} | options
        return vllm.flash_attn_varlen_func(
            self.q, self.k_cache, self.v_cache, 6, self.cu_q, 70, **arguments
        )

    def unified(self, out=None, causal=True, window=(-1, -1), descales=(None,) * 3, **options):
        out = torch.full_like(self.q, math.nan) if out is None else out
        batch = (self.cu_q, 6, ints(*self.kv_lens), 70, 0.25, causal, window, self.table, 0)
        vllm.unified_attention(
            self.q, self.k_cache, self.v_cache, out, *batch, *descales, **options
        )
        return out


def test_varlen_functions_agree_to_the_bit_on_packed_and_paged_keys():
    r = Ragged()
    lengths, options = (r.cu_q, r.cu_k, 6, 70), {"causal": True, "return_attn_probs": True}
    first = flash_attn.flash_attn_varlen_func(r.q, r.k, r.v, *lengths, **options)[:2]
    assert_close(first, r.plain(causal=True), **CLOSE)
    with_lse = {"causal": True, "return_softmax_lse": True, "num_splits": 3}
    for other in (
        flash_attn.flash_attn_varlen_func(
            r.q, r.k_cache, r.v_cache, *lengths, block_table=r.table, **options
        )[:2],
        vllm.flash_attn_varlen_func(r.q, r.k, r.v, 6, r.cu_q, 70, r.cu_k, **with_lse),
        r.vllm(scheduler_metadata=torch.zeros(3), **with_lse),
    ):
        assert list(map(raw, other)) == list(map(raw, first))


@pytest.mark.parametrize("longest", [None, 2**62])
def test_varlen_takes_none_for_off_and_finds_the_longest_itself(longest):
    r = Ragged()
    call = partial(flash_attn.flash_attn_varlen_func, r.q, r.k, r.v, r.cu_q, r.cu_k)
    assert call(None, longest, softcap=None, window_size=(None, None)).equal(call(6, 70))


def test_varlen_takes_slopes_for_each_sequence():
    r, slopes = Ragged(), torch.rand(5, 4)
    expected = packed(*(plain(*x, slopes=s) for x, s in zip(r.sequences(), slopes, strict=True)))
    assert_close(r.vllm(alibi_slopes=slopes, return_softmax_lse=True), expected, **CLOSE)


def test_vllm_fills_out_and_follows_the_version_on_empty_rows():
    r, sinks = Ragged(), torch.randn(4).bfloat16()
    out = torch.empty_like(r.q)
    assert r.vllm(out=out, s_aux=sinks, window_size=[2, 0], fa_version=3) is out
    assert_close(out, r.plain(sinks=sinks.double(), window_size=(2, 0))[0], **CLOSE)
    for version, empty in ((2, math.inf), (3, -math.inf)):
        assert (r.vllm(return_softmax_lse=True, fa_version=version)[1][:, 3:5] == empty).all()


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("fp8_query", [False, True])
def test_vllm_descales(rows, fp8_query):
    r = Ragged()
    descales = (torch.rand(3, rows, 2) + 0.5).expand(3, 5, 2)
    stored = r.q.to(FP8) if fp8_query else r.q
    r.q, r.k, r.v = stored.float(), r.k.to(FP8).float(), r.v.to(FP8).float()
    expected = packed(
        *(
            plain(q * (a.repeat_interleave(2, 0) if fp8_query else 1), k * b, v * c, causal=True)
            for (q, k, v), a, b, c in zip(r.sequences(), *descales[..., None], strict=True)
        )
    )[0]
    r.q, r.k_cache, r.v_cache = stored, r.k_cache.to(FP8), r.v_cache.to(FP8)
    names = dict(zip(("q_descale", "k_descale", "v_descale"), descales, strict=True))
    out = r.unified(torch.empty(r.q.shape), descales=descales)
    # Matrix units round the weights of a 16-bit query to its 8 bits.
    assert_close(out, expected, **CLOSE | ({"atol": 2**-6} if fp8_query else {}))
    assert_close(r.vllm(causal=True, **names), out.bfloat16() if fp8_query else out)


@pytest.mark.parametrize(
    ("options", "rule"),
    [
        ({"window": (2, 0)}, lambda i, p, j: (j <= p) & (p - j < 3)),
        ({"window": (2, 0), "causal": False}, lambda i, p, j: (p - j).abs() < 3),
        ({"causal": torch.arange(5) > 0}, lambda i, p, j: (j <= p) | (i == 0)),
        ({"window": (3, 0), "chunk_lookback": 1}, lambda i, p, j: (j <= p) & (p // 2 - j // 2 < 2)),
        (
            {"mm_prefix_range": ints(2, 5).expand(5, 1, 2)},
            lambda i, p, j: (j <= p) | ((p >= 2) & (p <= 5) & (j <= 5)),
        ),
    ],
)
def test_unified_attention(options, rule):
    r = Ragged()
    expected = packed(
        *(
            plain(
                q,
                k,
                v,
                see=rule(i, torch.arange(len(k) - len(q), len(k))[:, None], torch.arange(len(k))),
            )
            for i, (q, k, v) in enumerate(r.sequences())
        )
    )
    assert_close(r.unified(**options), expected[0], **CLOSE)


def test_unified_attention_quantizes_its_output():
    r, scale = Ragged(), torch.tensor(1 / 256)
    out = r.unified(torch.empty_like(r.q, dtype=FP8), output_scale=scale)
    assert raw(out) == raw((r.unified() * 256).clamp(-448, 448).to(FP8))
    assert out.float().max() == 448


def rotated(x, angles, interleaved):
    pairs = angles.shape[1]
    order = (
        torch.arange(2 * pairs).view(pairs, 2)
        if interleaved
        else torch.arange(2 * pairs).view(2, pairs).T
    )
    turned = torch.view_as_complex(x[..., order].contiguous()) * (1j * angles[:, None]).exp()
    x = x.clone()
    x[..., order] = torch.view_as_real(turned)
    return x


@pytest.mark.parametrize(
    ("layout", "dim", "new", "causal", "interleaved"),
    [
        ("rows", 16, 3, True, True),
        ("rows", 13, 2, False, False),
        ("indexed", 16, 3, True, False),
        ("paged", 16, 1, False, True),
    ],
)
def test_flash_attn_with_kvcache(layout, dim, new, causal, interleaved):
    lens, pads, rows = ints(5, 8), ints(2, 0), [2, 0] if layout == "indexed" else [0, 1]
    q, (k, v) = torch.randn(2, 3, 4, dim), torch.randn(2, 2, new, 2, dim)
    caches, angles = torch.randn(2, 3, 12, 2, dim), torch.randn(12, 4)
    expected = caches.clone()
    options = {"cache_batch_idx": ints(*rows)} if layout == "indexed" else {}
    given = caches
    if layout == "paged":
        given, options = caches.view(2, 9, 4, 2, dim), {"block_table": torch.arange(6).view(2, 3)}
    out, lse = flash_attn.flash_attn_with_kvcache(
        *(q, *given, k, v, angles.cos(), angles.sin(), lens),
        cache_leftpad=pads,
        causal=causal,
        rotary_interleaved=interleaved,
        return_softmax_lse=True,
        **options,
    )
    for i, (row, at, pad) in enumerate(zip(rows, lens, pads, strict=True)):
        expected[0, row, at : at + new] = rotated(k[i], angles[at : at + new], interleaved)
        expected[1, row, at : at + new] = v[i]
        own = rotated(q[i], angles[at : at + (3 if causal else 1)], interleaved)
        result = plain(own, *expected[:, row, pad : at + new], causal=causal)
        assert_close((out[i], lse[i]), result, **CLOSE)
    assert_close(caches, expected, **CLOSE)


@pytest.mark.any_device
def test_kvcache_takes_rows_of_padding():
    """Rows 1 and 2 share a spare page, and row 3 has none."""
    (q, k, v), caches = halves(3, 4, 2, 2, 16), halves(2, 3, 4, 2, 16)
    expected, table = caches.clone(), ints([2, 0], [1, 1], [1, 1], [-1, -1])
    q[3] = k[3] = v[3] = math.nan
    out, lse = flash_attn.flash_attn_with_kvcache(
        *(q, *caches, k, v, None, None, ints(3, 0, 0, -1)),
        block_table=table,
        return_softmax_lse=True,
    )
    for cache, new in zip(expected, (k, v), strict=True):
        cache[2, 3], cache[0, 0], cache[1, :2] = new[0, 0], new[0, 1], new[2]
    assert raw(caches) == raw(expected)
    assert_rounded(out[0], plain(q[0], *expected[:, [2, 0]].flatten(1, 2)[:, :5])[0])
    assert not out[3].any()
    assert lse[3].isposinf().all()


def test_kvcache_stores_the_last_of_the_rows_with_one_slot():
    (q, k, v), caches = torch.randn(3, 2, 1, 2, 16), torch.zeros(2, 1, 4, 2, 16)
    flash_attn.flash_attn_with_kvcache(q, *caches, k, v, None, None, 0, ints(0, 0))
    assert caches[:, 0, 0].equal(torch.stack([k, v])[:, 1, 0])


def test_packed_functions_take_their_tensors_apart():
    qkv, cu = torch.randn(1, 5, 3, 2, 16), offsets(5)
    options = (0.0, 0.3, True, (2, 0), 1.5, torch.rand(2), False, True)
    expected = flash_attn.flash_attn_func(*qkv.unbind(2), *options)
    q, kv = qkv[:, :, 0], qkv[:, :, 1:]
    for result in (
        flash_attn.flash_attn_qkvpacked_func(qkv, *options),
        flash_attn.flash_attn_kvpacked_func(q, kv, *options),
        flash_attn.flash_attn_varlen_qkvpacked_func(qkv[0], cu, 5, *options),
        flash_attn.flash_attn_varlen_kvpacked_func(q[0], kv[0], cu, cu, 5, 5, *options),
    ):
        assert list(map(raw, result)) == list(map(raw, expected))


def test_vllm_takes_lengths_beside_offsets():
    r, used = Ragged(), ints(5, 4, 0, 0, 66)
    expected = r.vllm(seqused_k=used)
    assert r.vllm(seqused_k=used, cu_seqlens_k=r.cu_k).equal(expected)
    assert vllm.flash_attn_varlen_func(r.q, r.k, r.v, 6, r.cu_q, 66, r.cu_k, used).equal(expected)


@pytest.mark.parametrize("keys", ["rope", "no rope", "apart"])
def test_vllm_runs_mla_by_q_v(keys, monkeypatch):
    rows, (q, q_v) = torch.randn(9, 1, 64), torch.randn(2, 3, 64).split([16, 48], 2)
    cache, table = paged([rows])
    k, v = cache[..., :16] if keys == "no rope" else cache[..., 48:], cache[..., :48]
    own_k = rows[..., :16] if keys == "no rope" else rows[..., 48:]
    read, attend = [], octavo.mla_attention
    monkeypatch.setattr(
        octavo, "mla_attention", lambda *x, **y: read.append(x[1].data_ptr()) or attend(*x, **y)
    )
    result = vllm.flash_attn_varlen_func(
        *(q, k.clone() if keys == "apart" else k, v, 2, offsets(2), 9, None, ints(9), q_v),
        softmax_scale=1 / 8,
        causal=True,
        block_table=table,
        return_softmax_lse=True,
    )
    whole = torch.cat([q, q_v], 2), torch.cat([own_k, rows[..., :48]], 2)
    assert_close(result, plain(*whole, rows[..., :48], causal=True), **CLOSE)
    assert (read == [cache.data_ptr()]) == (keys != "apart")


def latent_call(q, rows, query_lens, **options):
    """As vLLM's MLA back ends call, with a latent of 48 channels and a rope of 16."""
    return vllm.flash_attn_varlen_func(
        *(q[..., 48:], rows[..., 48:], rows[..., :48], max(query_lens), offsets(*query_lens), 99),
        q_v=q[..., :48],
        softmax_scale=1 / 8,
        return_softmax_lse=True,
        **options,
    )


@pytest.mark.parametrize(("query_lens", "interleave"), [((4, 2, 1), 1), ((1, 1, 1), 4)])
def test_vllm_context_parallelism_places_each_ranks_keys(query_lens, interleave):
    totals, q = (13, 2, 6), torch.randn(sum(query_lens), 3, 64)
    sequences = torch.randn(sum(totals), 1, 64).split(totals)
    for rank in range(3):
        owned = [torch.arange(total) // interleave % 3 == rank for total in totals]
        cache, table = paged([rows[own] for rows, own in zip(sequences, owned, strict=True)])
        result = latent_call(
            *(q, cache, query_lens),
            seqused_k=ints(*(int(own.sum()) for own in owned)),
            block_table=table,
            causal=True,
            cp_world_size=3,
            cp_rank=rank,
            cp_tot_seqused_k=ints(*totals),
        )
        expected = [
            plain(x, rows, rows[..., :48], see=own.expand(len(x), -1).tril(len(rows) - len(x)))
            for x, rows, own in zip(q.split(query_lens), sequences, owned, strict=True)
        ]
        assert_close(result, packed(*expected), **CLOSE)


def test_vllm_gathers_only_the_listed_rows_of_each_sequence():
    q, rows = torch.randn(4, 3, 64), torch.full((12, 1, 64), math.nan)
    rows[[0, 2, 4, 6, 11]] = torch.randn(5, 1, 64)
    lists = ints([4, 0, 2], [2, -1, 1], [6, -1, 1], [3, 3, 3])
    options = {"cu_seqlens_k": offsets(5, 7), "gather_kv_indices": lists, "fa_version": 4}
    out, lse = latent_call(q, rows, (2, 2), gather_kv_valid_length=ints(3, 2, 3, 0), **options)
    for token, seen in enumerate(([4, 0, 2], [2], [11, 6])):
        expected = plain(q[token, None], rows[seen], rows[seen, :, :48])
        assert_close((out[token, None], lse[token, :, None]), expected, **CLOSE)
    assert not out[3].any()
    assert lse[3].isneginf().all()

    lists[0, 0] = 6  # A row of the next sequence.
    with pytest.raises(ValueError, match="indices"):
        latent_call(q, rows, (2, 2), **options)


def test_vllm_takes_a_causal_flag_for_each_sequence():
    r, flags = Ragged(), ints(0, 1, 1, 1, 0)
    sequences = zip(r.sequences(), flags.tolist(), strict=True)
    expected = packed(*(plain(*own, causal=flag) for own, flag in sequences))
    result = r.vllm(causal=True, dynamic_causal=flags, return_softmax_lse=True)
    assert_close(result, expected, **CLOSE)


@pytest.mark.parametrize(("lens", "seen"), [(None, 6), (4, 4)])
def test_kvcache_lengths_may_be_one_number_or_none(lens, seen):
    q, k, v = torch.randn(3, 2, 6, 2, 16)
    out = flash_attn.flash_attn_with_kvcache(q, k, v, cache_seqlens=lens)
    assert raw(out) == raw(flash_attn.flash_attn_func(q, k[:, :seen], v[:, :seen]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cache_seqlens": ints(1, 6)}, r"kv_lens\[1\] is 7"),
        ({"cache_seqlens": ints(1, -2)}, r"cache_seqlens\[1\] is -2"),
        ({"cache_seqlens": None}, "cache_seqlens is a NoneType"),
        ({"cache_batch_idx": ints(0, 2)}, r"block_table\[1\]\[0\] is 2"),
        ({"q": torch.ones(2, 1, 3, 16)}, "q_heads is 3"),
        ({"q": torch.ones(2, 1, 4, 16).half()}, "float16"),
        ({"q": torch.ones(2, 1, 4, 16, requires_grad=True)}, "q requires grad"),
        ({"softmax_scale": math.nan}, "scale is nan"),
        ({"alibi_slopes": torch.ones(3)}, r"alibi_slopes has shape \[3\], but must be \[heads=4\]"),
        ({"rotary_cos": torch.ones(1, 4), "rotary_sin": torch.ones(1, 4)}, "a row for each"),
        ({"v": None}, "v is a NoneType"),
        ({"block_table": [[0], [1]]}, "block_table is a list"),
        ({"v_cache": None}, "v_cache is a NoneType"),
        ({"q": torch.ones(3, 1, 4, 16)}, r"k_cache has shape \[2, 6, 2, 16\]"),
        (
            {
                "q": torch.ones(2, 2, 4, 16),
                "cache_seqlens": 6,
                "block_table": ints(2, 0, 2, 1).view(2, 2),
                "window_size": (0, 0),
            },
            r"block_table\[0\]\[0\] is 2",
        ),
    ],
)
def test_kvcache_refuses_before_it_writes(changes, message):
    caches, new = torch.zeros(2, 2, 6, 2, 16), torch.ones(2, 1, 2, 16)
    arguments = {"q": torch.ones(2, 1, 4, 16), "k": new, "v": new, "cache_seqlens": 1} | changes
    with pytest.raises((ValueError, TypeError), match=message):
        flash_attn.flash_attn_with_kvcache(
            **{"k_cache": caches[0], "v_cache": caches[1]} | arguments
        )
    assert not caches.any()


@pytest.mark.any_device
@pytest.mark.parametrize(("name", "dtype"), [("auto", torch.bfloat16), ("fp8", torch.uint8)])
def test_reshape_and_cache_flash(name, dtype):
    rows, scales = halves(2, 4, 2, 16), (torch.tensor(0.5), torch.tensor([0.25, 2.0]))
    caches = torch.zeros(2, 2, 2, 4, 16, dtype=dtype).transpose(2, 3)
    vllm.reshape_and_cache_flash(*rows, *caches, torch.tensor([6, -1, 1]), name, *scales)
    for cache, own, scale in zip(caches, rows, scales, strict=True):
        expected = torch.zeros(8, 2, 16, dtype=dtype)
        held = own if name == "auto" else formats.fp8_e4m3(own, scale.view(-1, 1))[0].view(dtype)
        expected[[6, 1]] = held[[0, 2]]
        assert raw(cache) == raw(expected)


@pytest.mark.any_device
def test_merge_attn_states():
    q, (k, v) = torch.randn(5, 2, 16), torch.randn(2, 9, 2, 16)
    see = torch.ones(5, 9, dtype=torch.bool)
    see[0, :4] = see[1, 4:] = see[2] = False
    prefix = [x.float() for x in plain(q, k[:4], v[:4], see=see[:, :4])]
    suffix = [x.float() for x in plain(q, k[4:], v[4:], see=see[:, 4:])]
    prefix[0][[0, 2, 4]] = prefix[1][:, 4] = math.nan
    see[4, :4] = False
    expected, expected_lse = plain(q, k, v, see=see)
    expected_lse[:, 2] = -math.inf

    lse, small = torch.empty(2, 5), torch.empty(5, 2, 16, dtype=FP8)
    vllm.merge_attn_states(small, *prefix, *suffix, None, 4, torch.tensor(0.25))
    vllm.merge_attn_states(prefix[0], *prefix, *suffix, lse, 4)
    assert_close((prefix[0], lse), (expected, expected_lse), **CLOSE)
    assert raw(small) == raw((prefix[0] * 4).to(FP8))


@pytest.mark.parametrize(("kv_heads", "causal"), [(1, True), (3, False)])
def test_flash_mla_dense(kv_heads, causal):
    q, rows = torch.randn(3, 2, 6, 576), [torch.randn(n, kv_heads, 576) for n in (9, 0, 5)]
    out, lse = flash_mla.flash_mla_with_kvcache(
        q, *paged(rows), ints(9, 0, 5), 512, *flash_mla.get_mla_metadata(), causal=causal
    )
    for i, kv in enumerate(rows):
        assert_close((out[i], lse[i]), plain(q[i], kv, kv[..., :512], causal), **CLOSE)


def plain_list(q, kv, slots, sink):
    """One token: out, its largest logit, and lse."""
    kv = kv[slots[(slots >= 0) & (slots < len(kv))]]
    lse = plain(q[None], kv, kv[..., :512])[1][:, 0]
    logits = torch.cat(
        [q.double() @ kv[:, 0].double().T / 24, torch.full((len(q), 1), -math.inf)], 1
    )
    out = plain(q[None], kv, kv[..., :512], sinks=sink.double())[0][0]
    return out, logits.amax(1), lse


SINKS = torch.tensor([0.5, -math.inf, math.inf])


def test_flash_mla_sparse_decode():
    q, (held, kv) = torch.randn(2, 2, 3, 576), formats.fp8_ds_mla(torch.randn(20, 1, 576), 512)
    main, extra = torch.randint(-1, 12, (2, 2, 6)), torch.randint(-1, 8, (2, 2, 3))
    main[0, :, 4:], main[1, 1], extra[1, 1] = WILD_PAGE, -1, -1
    out, lse = flash_mla.flash_mla_with_kvcache(
        *(q, held[:12].view(FP8).view(3, 4, 1, -1), None, None, 512, flash_mla.FlashMLASchedMeta()),
        is_fp8_kvcache=True,
        indices=main,
        attn_sink=SINKS,
        extra_k_cache=torch.cat([held[12:].view(4, 2, 1, -1)] * 2, 1)[:, :2],
        extra_indices_in_kvcache=extra,
        topk_length=ints(4, 6),
    )
    slots = torch.cat([main, torch.where(extra < 0, -1, extra + 12)], 2)
    for i, j in ((0, 0), (0, 1), (1, 0), (1, 1)):
        assert_close(
            (out[i, j], lse[i, :, j]), plain_list(q[i, j], kv, slots[i, j], SINKS)[::2], **CLOSE
        )


def decode_record(cache, head_dim, route):
    """From a query of zeros over one token, by one of the three arguments that take records."""
    q, first = torch.zeros(1, 1, 2, head_dim), ints(0).view(1, 1, 1)
    options = {"k_cache": cache, "block_table": first[0], "cache_seqlens": ints(1)}
    if route != "dense":
        options["indices"] = first
    if route == "extra":
        size = octavo.MlaSpec(2, 1, head_dim=576, kv_format="fp8_ds_mla").row_size
        options |= {"extra_k_cache": cache, "extra_indices_in_kvcache": first}
        options |= {"k_cache": torch.zeros(1, 1, 1, size, dtype=torch.uint8), "indices": first - 1}
    return flash_mla.flash_mla_with_kvcache(
        q, head_dim_v=512, tile_scheduler_metadata=None, is_fp8_kvcache=True, **options
    )


@pytest.mark.parametrize("dtype", [torch.uint8, FP8, torch.int32])
@pytest.mark.parametrize(
    ("head_dim", "size", "route", "record"),
    [
        (512, 288, "dense", "V4.1's NVFP4"),
        (512, 288, "sparse", "V4.1's NVFP4"),
        (576, 352, "extra", "V3.2's NVFP4"),
    ],
)
def test_flash_mla_names_the_records_that_octavo_lacks(head_dim, size, route, record, dtype):
    cache = torch.full((1, 1, 1, size), 0x38, dtype=torch.uint8)  # 1 in e4m3
    cache[..., -16:] = 127  # 1 in e8m0
    with pytest.raises(ValueError, match=f"k_cache has {size} bytes .* DeepSeek {record} record"):
        decode_record(cache.view(dtype), head_dim, route)


@pytest.mark.parametrize("head_dim", [512, 576])
def test_flash_mla_reads_no_other_record(head_dim):
    q, first = torch.zeros(1, 2, head_dim), ints(0).view(1, 1, 1)
    for size in (288, 352, 512, 528, 576, 584, 656):
        cache = torch.zeros(1, 1, 1, size, dtype=torch.uint8)
        if (head_dim, size) not in ((576, 656), (512, 584), (512, 528)):
            with pytest.raises(ValueError, match="cache has"):
                decode_record(cache, head_dim, "sparse")
        for unflagged in (cache, cache.view(FP8)):
            with pytest.raises((ValueError, TypeError), match=r"cache (has|is)"):
                flash_mla.flash_mla_with_kvcache(q[None], unflagged, first[0], ints(1), 512, None)
            with pytest.raises((ValueError, TypeError), match=r"(kv|cache) (has|is)"):
                flash_mla.flash_mla_sparse_fwd(q, unflagged[0], first, 1.0)


def test_octavos_own_row_of_528_bytes_has_float32_scales():
    cache = torch.full((1, 1, 528), 0x38, dtype=torch.uint8)
    cache[0, 0, 512:] = torch.tensor([1.0, 2, 3, 4]).view(torch.uint8)
    q = torch.zeros(1, 2, 512)
    out = octavo.mla_attention(q, cache, [1], [1], [[0]], scale=1, kv_format="fp8_ds_mla")
    assert out[0, 0, ::128].tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("topk", [8, 4100])
def test_flash_mla_sparse_prefill(topk):
    q, kv = torch.randn(3, 3, 576), torch.randn(10, 1, 576)
    indices, lengths = torch.full((3, 1, topk), 10), [topk, topk - 4, 0]
    indices[:, 0, -8:] = torch.randint(-1, 12, (3, 8))
    results = flash_mla.flash_mla_sparse_fwd(q, kv, indices, 1 / 24, 512, SINKS, ints(*lengths))
    for i, length in enumerate(lengths):
        expected = plain_list(q[i], kv, indices[i, 0, :length], SINKS)
        assert_close([x[i] for x in results], expected, **CLOSE)


def plain_delta(q, k, v, g, beta, state):
    q, k = (
        torch.nn.functional.normalize(x.double(), dim=2).repeat_interleave(2, 1) for x in (q, k)
    )
    state, out = state.double(), torch.zeros(v.shape, dtype=torch.float64)
    for t in range(len(q)):
        state = state * g[t].exp().view(len(state), -1, 1)
        error = v[t] - torch.einsum("hkv,hk->hv", state, k[t])
        state = state + torch.einsum("hk,hv->hkv", k[t], beta[t, :, None] * error)
        out[t] = torch.einsum("hkv,hk->hv", state, q[t]) * q.shape[2] ** -0.5
    return out, state


@pytest.mark.any_device
@pytest.mark.parametrize("function", ["chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"])
@pytest.mark.parametrize("fused", [False, True])
def test_gated_delta_rule(function, fused):
    """With `fused`, also with the sequences back to back, and the states transposed."""
    lengths = [4, 0, 6] if fused else [5, 5]
    (q, k), v = torch.randn(2, 10, 2, 16), torch.randn(10, 4, 8)
    (a, b), (a_log, bias), first = (
        torch.randn(2, 10, 4),
        torch.randn(2, 4),
        torch.randn(len(lengths), 4, 16, 8),
    )
    g, beta = -a_log.exp() * torch.nn.functional.softplus(a + bias), 2 * b.sigmoid()
    inputs = {"q": q, "k": k, "v": v, "g": a if fused else g, "beta": b if fused else beta}
    flags = (
        "use_gate_in_kernel",
        "use_beta_sigmoid_in_kernel",
        "allow_neg_eigval",
        "state_v_first",
    )
    options = {"A_log": a_log, "dt_bias": bias, "cu_seqlens": offsets(*lengths).long()}
    before = raw(first)
    out, last = getattr(fla, function)(
        **{name: x.unflatten(0, (1 if fused else 2, -1)) for name, x in inputs.items()},
        initial_state=first.mT if fused else first,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        **(options | dict.fromkeys(flags, True) if fused else {}),
    )
    own = zip(*(x.split(lengths) for x in (q, k, v, g, beta)), first, strict=True)
    outs, states = zip(*(plain_delta(*x) for x in own), strict=True)
    assert_close(out.flatten(0, 1), torch.cat(outs), **CLOSE)
    assert_close(last.mT if fused else last, torch.stack(states), **CLOSE)
    assert raw(first) == before


@pytest.mark.any_device
@pytest.mark.parametrize("function", ["chunk_kda", "fused_recurrent_kda"])
@pytest.mark.parametrize("gate", ["given", "softplus", "bare", "bounded"])
def test_kda(function, gate):
    (q, k), v = torch.randn(2, 5, 2, 16), torch.randn(5, 4, 8)
    a, a_log, bias = torch.randn(5, 16, 4).mT, torch.randn(4), torch.randn(4, 16)
    beta, first, rate = torch.rand(5, 4), torch.randn(4, 16, 8), a_log.exp()[:, None]
    fused = {"use_gate_in_kernel": True, "A_log": a_log, "dt_bias": bias.flatten()}
    g, options = {
        "given": (-a.abs(), {}),
        "softplus": (-rate * torch.nn.functional.softplus(a + bias), fused),
        "bare": (-torch.nn.functional.softplus(a), {"use_gate_in_kernel": True}),
        "bounded": (
            -5 * (rate * (a + bias)).sigmoid(),
            fused | {"lower_bound": -5, "dt_bias": bias},
        ),
    }[gate]
    results = getattr(fla, function)(
        *(x[None] for x in (q, k, v, a if options else g, beta)),
        initial_state=first[None],
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        **options,
    )
    assert_close(
        [x[0] for x in results], plain_delta(q, k, v, g.contiguous(), beta, first), **CLOSE
    )


def test_gk_adds_to_g():
    (q, k, v), gk, (g, beta) = (
        torch.randn(3, 1, 3, 2, 8),
        -torch.rand(1, 3, 2, 8),
        torch.rand(2, 1, 3, 2),
    )
    for head, both in [(None, gk), (-g, gk - g[..., None])]:
        out, _ = fla.fused_recurrent_gated_delta_rule(q, k, v, head, gk, beta=beta)
        assert raw(out) == raw(fla.chunk_kda(q, k, v, both, beta)[0])


@pytest.mark.parametrize("tokens", [0, 1, 70])
def test_kda_as_kimi_linear_calls_it(tokens):
    source = pytest.importorskip("transformers.models.kimi_linear.modeling_kimi_linear")
    q, k, v, g = torch.randn(4, 2, tokens, 2, 16)
    options = {
        "g": -g.abs(),
        "beta": torch.rand(2, tokens, 2),
        "initial_state": torch.randn(2, 2, 16, 16),
    }
    options |= {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    ours = fla.fused_recurrent_kda if tokens == 1 else fla.chunk_kda
    expected = source.recurrent_kimi_delta_attention(q, k, v, **options)
    assert_close(ours(q, k, v, **options), expected, **CLOSE)


def test_gated_delta_rule_defaults_to_no_decay_and_a_zero_state():
    q, k, v = torch.randn(3, 1, 3, 2, 8).bfloat16()
    g, state = torch.zeros(1, 3, 2), torch.zeros(1, 2, 8, 8)
    out, last = fla.fused_recurrent_gated_delta_rule(q, k, v)
    assert last is None
    assert raw(out) == raw(
        fla.chunk_gated_delta_rule(q, k, v, g, g + 1, None, state, chunk_size=32)[0]
    )


def test_a_chunk_function_returns_the_dtype_of_q_and_a_recurrent_one_that_of_v():
    q, v, g = torch.randn(1, 3, 2, 8), halves(1, 3, 2, 8), -torch.rand(1, 3, 2, 8)
    flags = {"return_intermediate_states": False, "disable_recompute": True, "use_graph": True}
    for chunk, recurrent, decay in [
        (fla.chunk_gdn, fla.fused_recurrent_gdn, g[..., 0]),
        (fla.chunk_kda, fla.fused_recurrent_kda, g),
    ]:
        out = recurrent(q, q, v, decay, beta=-g[..., 1])[0]
        assert out.dtype == v.dtype
        assert raw(chunk(q, q, v, decay, -g[..., 1], **flags)[0]) == raw(out.float())


def test_gated_delta_rule_knows_the_old_name_of_state_v_first():
    q, v = torch.randn(1, 3, 2, 8), torch.randn(1, 3, 2, 4)
    options = {"output_final_state": True, "transpose_state_layout": True}
    with pytest.warns(DeprecationWarning, match="old name"):
        assert fla.fused_recurrent_gated_delta_rule(q, q, v, **options)[1].shape == (1, 2, 4, 8)
    with pytest.raises(ValueError, match="only one"):
        fla.fused_recurrent_gated_delta_rule(q, q, v, state_v_first=True, **options)


def halves(*shape):
    return torch.randn(shape).bfloat16()


def assert_rounded(got, expected):
    """Within two roundings to bfloat16 of values below 4: of the weights, and of the result."""
    assert_close(got, expected, rtol=0, atol=2**-6, check_dtype=False)


@pytest.mark.any_device
def test_attention_in_bfloat16():
    r, slopes = Ragged(), torch.rand(5, 4)
    r.q, r.k, r.v, r.k_cache, r.v_cache = (
        x.bfloat16() for x in (r.q, r.k, r.v, r.k_cache, r.v_cache)
    )
    result = flash_attn.flash_attn_varlen_func(
        r.q, r.k, r.v, r.cu_q, r.cu_k, 6, 70, alibi_slopes=slopes, return_attn_probs=True
    )
    expected = packed(*(plain(*x, slopes=s) for x, s in zip(r.sequences(), slopes, strict=True)))
    assert_rounded(result[:2], expected)
    for out in (r.unified(window=(2, 0)), r.vllm(window_size=(2, 0))):
        assert_rounded(out, r.plain(window_size=(2, 0))[0])

    q, (k, v), caches = halves(1, 2, 4, 13), halves(2, 1, 2, 2, 13), halves(2, 1, 9, 2, 13)
    out = flash_attn.flash_attn_with_kvcache(
        q, *caches, k, v, cache_seqlens=5, cache_leftpad=ints(1)
    )
    assert raw(caches[:, :, 5:7]) == raw(torch.stack([k, v]))
    assert_rounded(out[0], plain(q[0], *caches[:, 0, 1:7])[0])


@pytest.mark.any_device
def test_flash_mla_in_bfloat16():
    q, kv, indices = halves(2, 3, 576), halves(10, 1, 576), torch.randint(-1, 12, (2, 1, 8))
    results = flash_mla.flash_mla_sparse_fwd(q, kv, indices, 1 / 24, 512, SINKS)
    for i, (out, *logits) in enumerate(zip(*results, strict=True)):
        expected = plain_list(q[i], kv, indices[i, 0], SINKS)
        assert_rounded(out, expected[0])
        assert_close(logits, expected[1:], **CLOSE)
    cache, table = paged([kv.float()])
    out, lse = flash_mla.flash_mla_with_kvcache(
        q[None], cache.bfloat16(), table, ints(10), 512, None
    )
    assert_rounded((out[0], lse[0]), plain(q, kv, kv[..., :512]))


def test_nothing_is_read_on_the_host_or_made_there(monkeypatch):
    """Tensors on the meta device have no values, so a step that would synchronize raises."""

    def new(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    def on_device(*args, **options):
        assert all(x.is_meta for x in (*args, *options.values()) if torch.is_tensor(x))

    def attention(q, *args, **options):
        on_device(*args, **options)
        return new(*q.shape[:2], options.get("v_dim", 16)), new(*q.shape[:2], dtype=torch.float32)

    for name in ("attention", "mla_attention"):
        monkeypatch.setattr(octavo, name, attention)
    monkeypatch.setattr(octavo, "gated_delta_rule", lambda *x, **y: attention(*x, **y)[0])
    monkeypatch.setattr(octavo, "Batch", on_device)
    monkeypatch.setattr(flash_attn, "bind", lambda *_, **__: None)
    monkeypatch.setattr(octavo, "append_kv", on_device)

    x, rows, angles = new(2, 3, 2, 16), new(6, 2, 16), new(9, 4)
    lens, cu, table, lists = (new(*s, dtype=torch.int32) for s in ([2], [3], [2, 1], [6, 1, 4]))
    scale, fp8 = new(dtype=torch.float32).expand(2, 2), x.to(FP8)
    results = [
        flash_attn.flash_attn_func(x, x, x, alibi_slopes=new(2)),
        flash_attn.flash_attn_varlen_func(rows, rows, rows, cu, cu, 3, 3),
        flash_attn.flash_attn_with_kvcache(x, x, x, x, x, angles, angles, lens, lens, lens),
        vllm.flash_attn_varlen_func(
            *(rows.to(FP8), fp8, fp8, 3, cu, 3, None, lens),
            block_table=table,
            q_descale=scale,
            k_descale=scale,
        ),
        *flash_mla.flash_mla_with_kvcache(x, x, table, lens, 8, None),
        *flash_mla.flash_mla_sparse_fwd(rows, rows[:, :1], lists, 1, 8, new(2), lists[:, 0, 0]),
        fla.fused_recurrent_gated_delta_rule(*[rows[None]] * 3, cu_seqlens=cu)[0],
    ]
    assert all(result.is_meta for result in results)


X = torch.zeros(1, 2, 2, 16)
REFUSALS = {
    "dropout_p is 0.1": lambda r: flash_attn.flash_attn_func(X, X, X, 0.1),
    "q is a ndarray": lambda r: flash_attn.flash_attn_func(X.numpy(), X, X),
    r"k has shape \[2, 2, 16\]": lambda r: flash_attn.flash_attn_func(X, X[0], X),
    "window_size is": lambda r: flash_attn.flash_attn_func(X, X, X, window_size=(1,)),
    "window_size is 4": lambda r: flash_attn.flash_attn_func(X, X, X, window_size=4),
    "head_dim must be from 1": lambda r: flash_attn.flash_attn_func(*[X[..., :0]] * 3),
    "max_seqlen_k is 69": lambda r: flash_attn.flash_attn_varlen_func(
        r.q, r.k, r.v, r.cu_q, r.cu_k, 6, 69
    ),
    r"cu_seqlens_q starts with \[1\]": lambda r: flash_attn.flash_attn_varlen_func(
        r.q, r.k, r.v, r.cu_q + 1, r.cu_k, 6, 70
    ),
    r"cu_seqlens_k\[1:3\] is \[7, 6\]": lambda r: flash_attn.flash_attn_varlen_func(
        r.q, r.k, r.v, r.cu_q, ints(0, 7, 6, 11, 16, 86), 6, 70
    ),
    "cu_seqlens is torch.float32": lambda r: fla.fused_recurrent_gated_delta_rule(
        X, X, X, cu_seqlens=torch.tensor([0.0, 2.0])
    ),
    r"out has shape \[2, 2, 13\]": lambda r: vllm.flash_attn_varlen_func(
        *[X[0, :1, :, :13]] * 3, 1, ints(0, 1), 1, ints(0, 1), out=torch.zeros(2, 2, 13)
    ),
    "must have 1 with q_v": lambda r: r.vllm(q_v=r.q),
    "q_v is given, so there must be no window_size": lambda r: r.vllm(q_v=r.q, window_size=(2, 0)),
    r"qkv has shape \[1, 2, 2, 16\]": lambda r: flash_attn.flash_attn_varlen_qkvpacked_func(
        X, ints(0, 1), 1
    ),
    "cp_world_size is 2": lambda r: r.vllm(cp_world_size=2),
    "cp_rank is 1": lambda r: r.vllm(cp_rank=1),
    r"seqused_k\[0\] is 7, but must be 4": lambda r: r.vllm(
        q_v=r.q, causal=True, cp_world_size=2, cp_tot_seqused_k=ints(*r.kv_lens)
    ),
    "gather_kv_indices needs q_v": lambda r: r.vllm(gather_kv_indices=r.table),
    "gather_kv_valid_length is given": lambda r: r.vllm(gather_kv_valid_length=r.cu_q),
    "dynamic_causal is given": lambda r: r.vllm(dynamic_causal=ints(0, 1, 1, 1, 0)),
    "mask_mod is .*, but Octavo supports only None": lambda r: r.vllm(mask_mod=min),
    "s_aux is a ndarray": lambda r: r.vllm(s_aux=torch.zeros(4).numpy()),
    r"sinks has shape \[3\]": lambda r: r.unified(sinks=torch.zeros(3)),
    "value is a ndarray": lambda r: vllm.reshape_and_cache_flash(
        X[0], X[0].numpy(), r.k_cache, r.v_cache, ints(0, 1), "auto", X, X
    ),
    "qq_bias is given": lambda r: r.unified(qq_bias=X),
    "use_alibi_sqrt is True": lambda r: r.unified(use_alibi_sqrt=True),
    "kv_quant_mode is 3": lambda r: r.unified(kv_quant_mode=3),
    "output_scale is None": lambda r: r.unified(r.q.to(FP8)),
    "kv_cache_dtype is 'fp8_e5m2'": lambda r: vllm.reshape_and_cache_flash(
        X[0], X[0], r.k_cache, r.v_cache, ints(0, 1), "fp8_e5m2", X, X
    ),
    "prefill_tokens_with_context is -1": lambda r: vllm.merge_attn_states(
        X[0].clone(), *(X[0], X[0, :, :, 0]) * 2, prefill_tokens_with_context=-1
    ),
    "need indices": lambda r: flash_mla.flash_mla_with_kvcache(
        X, X, ints(0)[None], ints(2), 8, None, attn_sink=X
    ),
    "gv is given": lambda r: fla.fused_recurrent_gated_delta_rule(X, X, X, gv=X),
    "gk has shape": lambda r: fla.fused_recurrent_gated_delta_rule(X, X, X, gk=X[..., :1]),
    "return_intermediate_states is True": lambda r: fla.chunk_kda(
        X, X, X, X, X[..., 0], return_intermediate_states=True
    ),
    "beta has shape": lambda r: fla.fused_recurrent_gated_delta_rule(X, X, X, beta=X),
    "head_first is True": lambda r: fla.chunk_gated_delta_rule(X, X, X, X, X, head_first=True),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    wrong_type = message.endswith(("ndarray", "float32"))
    with pytest.raises(TypeError if wrong_type else ValueError, match=message):
        REFUSALS[message](Ragged())
