"""SGLang's own RadixAttention, pools and ForwardBatch give the bits of a checked direct call."""

from types import SimpleNamespace

import pytest
import torch
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, ReqToTokenPool
from sglang.srt.model_executor import forward_batch_info
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.runner_utils.forward_batch import set_forward_batch
from sglang.srt.model_executor.runner_utils.prefill_graph import prefill_graph_scope
from sglang.srt.speculative.ngram_info import NgramVerifyInput

from support import DTYPES, WILD_PAGE, Step, raw

# (new tokens, all tokens) of each request. One with no tokens pads the step.
EXTEND = [(1, 700), (4, 50), (33, 33), (20, 90), (0, 0)]
DECODE = [(1, 700), (1, 1), (1, 33), (0, 0), (0, 0)]
VERIFY = [(5, 700), (5, 6), (5, 34), (0, 0)]
TREES = {0: [-1, 0, 0, 1, 2], 1: [-1, 0, 1, 2, 3], 2: [-1, 0, 0, 0, 3]}
SINKS = torch.tensor([-1, 0, 0.5, 3])


class Runner:
    """What SGLang's model runner holds for a back end. Its pool has a step's context, and NaN."""

    def __init__(self, step, **changes):
        spec, size = step.spec, step.spec.block_size
        self.step, self.page_size = step, size
        self.dtype = self.kv_cache_dtype = step.q.dtype
        self.use_mla_backend = False
        self.model_config = SimpleNamespace(
            is_encoder_decoder=False, attention_chunk_size=step.variant.get("chunk")
        )
        self.runner_ids = SimpleNamespace(needs_read_translate=False)
        self.token_to_kv_pool = pool = MHATokenToKVPool(
            *(step.blocks * size, size, self.dtype, spec.kv_heads, spec.head_dim, 1, "cpu", False),
            v_head_dim=spec.v_head_dim,
            enable_alt_stream=False,
        )
        step.erase_own_keys()
        for rows, pages in zip(pool.get_kv_buffer(0), (step.k_cache, step.v_cache), strict=True):
            rows[:size], rows[size:] = torch.nan, pages.flatten(0, 1)  # Page 0 is for padding.

        slots = (step.table[..., None] + 1) * size + torch.arange(size)
        slots[step.table == WILD_PAGE] = WILD_PAGE
        self.req_to_token_pool = ReqToTokenPool(len(slots), slots[0].numel(), "cpu", False)
        self.req_to_token_pool.req_to_token[1:] = slots.flatten(1).flip(0)
        vars(self).update(changes)

    def batch(self, mode, **fields):
        step = self.step
        query_lens, kv_lens = torch.tensor(step.query_lens), torch.tensor(step.kv_lens)
        if mode == ForwardMode.TARGET_VERIFY:
            kv_lens = kv_lens - query_lens
        elif mode != ForwardMode.DECODE:
            fields |= {"extend_seq_lens": query_lens, "extend_prefix_lens": kv_lens - query_lens}
        slots = torch.zeros(len(step.q), dtype=torch.int64)
        slots[: step.tokens] = torch.tensor(step.slots) + self.page_size
        return ForwardBatch(
            forward_mode=mode,
            batch_size=len(kv_lens),
            input_ids=torch.zeros_like(slots),
            req_pool_indices=torch.arange(len(kv_lens), 0, -1) * (query_lens > 0),
            seq_lens=kv_lens,
            seq_lens_cpu=kv_lens,
            seq_lens_sum=int(kv_lens.sum()),
            out_cache_loc=slots,
            **fields,
        )

    def forward(self, batch, arguments=None, **options):
        step, spec = self.step, self.step.spec
        sizes = (spec.q_heads, spec.head_dim, spec.head_dim**-0.5, spec.kv_heads)
        layer = RadixAttention(*sizes, layer_id=0, v_head_dim=spec.v_head_dim, **options)
        backend = ATTENTION_BACKENDS["octavo"](self)
        backend.init_forward_metadata(batch)
        with forward_context(ForwardContext(attn_backend=backend)):
            q, k, v = (x.flatten(1) for x in (step.q, step.k, step.v))
            return layer(q, k, v, batch, **arguments or {})


def checked(seqs, **options):
    return Step(seqs, **{"block_size": 1} | options).run().check()


@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mode", [ForwardMode.EXTEND, ForwardMode.MIXED, ForwardMode.DECODE])
def test_padded_step(mode, dtype, page_size):
    step = checked(DECODE if mode.is_decode() else EXTEND, dtype=dtype, block_size=page_size)
    written = [raw(step.k_cache), raw(step.v_cache)]
    runner = Runner(step)
    assert raw(runner.forward(runner.batch(mode))) == raw(step.out)
    assert [raw(x[page_size:]) for x in runner.token_to_kv_pool.get_kv_buffer(0)] == written


def test_a_step_that_sglang_pads_to_a_number_of_tokens():
    step = checked(EXTEND, padding=70)
    runner = Runner(step)
    batch = runner.batch(ForwardMode.EXTEND, global_num_token_non_padded_cpu=step.tokens)
    assert raw(runner.forward(batch)) == raw(step.out)


@pytest.mark.parametrize("on_cpu", [False, True])
def test_requests_that_sglang_adds_as_padding(on_cpu, monkeypatch):
    monkeypatch.setattr(forward_batch_info, "_is_cpu", on_cpu)
    step = checked(DECODE[:3], padding=2)
    runner = Runner(step)
    runner.attn_backend = ATTENTION_BACKENDS["octavo"](runner)
    batch = runner.batch(ForwardMode.DECODE, positions=torch.zeros(5, dtype=torch.int64))
    batch._pad_inputs_to_size(runner, num_tokens=5, bs=5)
    assert batch.seq_lens.tolist() == [700, 1, 33, 0, 0]
    assert raw(runner.forward(batch)) == raw(step.out)


@pytest.mark.parametrize("whole_bucket", [False, True])
def test_a_step_in_the_bucket_of_a_prefill_graph(whole_bucket):
    """The layer hands the back end the step's own rows, or all that the graph was captured with."""
    step = checked(EXTEND, padding=70)
    runner, rows = Runner(step), len(step.q) if whole_bucket else step.tokens
    batch = runner.batch(ForwardMode.EXTEND, global_num_token_non_padded_cpu=rows)
    with prefill_graph_scope(full_graph=True), set_forward_batch(batch):
        assert raw(runner.forward(batch)[:rows]) == raw(step.out[:rows])


def tree_mask(step, with_cached_keys):
    rows = []
    for i, (drafts, keys) in enumerate(step.seqs):
        seen = step.visible(i) if drafts else torch.ones(5, 5, dtype=torch.bool)
        rows.append(seen if with_cached_keys else seen[:, max(keys - 5, 0) :])
    return torch.cat([row.flatten() for row in rows]).bool()


@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize("mask", [None, "of drafts", "of all keys"])
def test_verify(mask, page_size):
    step = checked(VERIFY, trees=mask and TREES, block_size=page_size, padding=5)
    flat = tree_mask(step, mask == "of all keys") if mask else torch.empty(0)
    runner, drafts = Runner(step), NgramVerifyInput(custom_mask=flat, draft_token_num=5)
    batch = runner.batch(ForwardMode.TARGET_VERIFY, spec_info=drafts)
    assert raw(runner.forward(batch)) == raw(step.out)


VARIANTS = {
    "window": ({"window": 24}, {"sliding_window_size": 23}),
    "chunks": ({"chunk": 32}, {"use_irope": True}),
    "softcap": ({"softcap": 2.0}, {"logit_cap": 2.0}),
    "sinks": ({"sinks": SINKS}, {"arguments": {"sinks": torch.nn.Parameter(SINKS.bfloat16())}}),
    "narrow values": ({"dims": (192, 128)}, {}),
    "encoder": ({"causal": False}, {"attn_type": AttentionType.ENCODER_ONLY}),
    "EmbeddingGemma's layers": (
        {"causal": False, "window": 24},
        {"attn_type": AttentionType.DECODER_BIDIRECTIONAL, "sliding_window_size": 23},
    ),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variant(name):
    ours, theirs = VARIANTS[name]
    step = checked(EXTEND, **ours)
    runner = Runner(step)
    assert raw(runner.forward(runner.batch(ForwardMode.EXTEND), **theirs)) == raw(step.out)


@pytest.mark.parametrize(
    ("changes", "options", "feature"),
    [
        ({"use_mla_backend": True}, {}, "MLA"),
        ({"kv_cache_dtype": torch.float8_e5m2}, {}, "a torch.float8_e5m2 cache"),
        ({}, {"is_cross_attention": True}, "cross attention"),
        ({}, {"pos_encoding_mode": "ALIBI"}, "the position encoding ALIBI"),
        ({}, {"arguments": {"rel_bias": SINKS}}, "the argument rel_bias"),
        ({}, {"window_anchor_at_start": True}, "a window that is anchored"),
        ({}, {"sliding_window_size": 8}, "a tree of drafts in a local layer"),
    ],
)
def test_refusals(changes, options, feature):
    step = Step(VERIFY, trees=TREES, block_size=1, padding=5)
    drafts = NgramVerifyInput(custom_mask=tree_mask(step, False), draft_token_num=5)
    runner = Runner(step, **changes)
    with pytest.raises(ValueError, match=f"does not support {feature}"):
        runner.forward(runner.batch(ForwardMode.TARGET_VERIFY, spec_info=drafts), **options)


@pytest.mark.parametrize(
    ("mode", "fields", "feature"),
    [
        (ForwardMode.EXTEND, {"bidir_blocks": [(696, 700)] + [(-1, -1)] * 3}, "a bidirectional"),
        (ForwardMode.TARGET_VERIFY, {"ragged_verify_layout": object()}, "unequal numbers"),
    ],
)
def test_refused_steps(mode, fields, feature):
    runner = Runner(Step(VERIFY, block_size=1))
    with pytest.raises(ValueError, match=f"does not support {feature}"):
        runner.forward(runner.batch(mode, **fields))
