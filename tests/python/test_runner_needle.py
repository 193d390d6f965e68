"""Padded decode beside a long context, on KV blocks that are split into kernel blocks."""

import pytest
import torch

import octavo
from models import random_prompts, tiny_model
from octavo.runner import Runner
from octavo.runner._cache import KvCache
from octavo.runner._layers import Attention

KV_BLOCKS, KV_BLOCK_SIZE, KERNEL_BLOCK_SIZE, BUCKET, NEW = 9, 640, 128, 8, 4
# Token 0 is left to the padding. The first prompt has two full blocks, which are cached.
PROMPTS = [[token or 1 for token in p] for p in random_prompts(1290, 3, 40, 17, 9, 128, 60)]
FOLLOW_UP = PROMPTS[0][:1285] + PROMPTS[1]


def hybrid(padding):
    model = tiny_model("qwen3_next", max_position_embeddings=2048)
    with torch.no_grad():
        model.model.embed_tokens.weight[0] *= padding
        model.lm_head.weight[0] = 0
    return model


@pytest.fixture(scope="module")
def lone_runs():
    """Filled by the first test that needs each."""
    return {}


@pytest.fixture
def needle(monkeypatch, logits, lone_runs):
    """Says which of three properties hold. `pad_block` is where an engine would write padding."""

    def lone(prompt):
        if tuple(prompt) not in lone_runs:
            [new] = Runner(hybrid(1), prefix_cache=False).generate([prompt], NEW)
            lone_runs[tuple(prompt)] = logits(0, prompt, new)
        return lone_runs[tuple(prompt)]

    def run(requests, shared, padding=torch.nan, pad_block=None):
        prompts = PROMPTS[:requests]
        expected = [lone(prompt) for prompt in [*prompts, FOLLOW_UP]]
        layout = octavo.CacheLayout(KV_BLOCKS, KV_BLOCK_SIZE, KERNEL_BLOCK_SIZE, shared=shared)
        steps, describe, attend = [], KvCache.describe, Attention.run

        def record(cache, live, *lengths):
            layers = zip(cache._layers, cache._storage, strict=True)
            [pages] = (storage for layer, storage in layers if isinstance(layer, Attention))
            steps.append((len(live), cache.pools[None].table(live)[0], pages))
            return describe(cache, live, *lengths)

        def attend_and_write_padding(layer, binding, storage, out, q, k, v, *options):
            if len(k) == BUCKET:
                k_pad, v_pad = k[steps[-1][0] :], v[steps[-1][0] :]
                assert (k_pad.isnan() == torch.tensor(padding).isnan()).all()
                if pad_block is not None:
                    slots = getattr(layout, pad_block) * KERNEL_BLOCK_SIZE + torch.arange(
                        len(k_pad)
                    )
                    octavo.append_kv(k_pad, v_pad, *storage, slots)
            attend(layer, binding, storage, out, q, k, v, *options)

        monkeypatch.setattr(KvCache, "describe", record)
        monkeypatch.setattr(Attention, "run", attend_and_write_padding)
        runner = Runner(hybrid(padding), buckets=[BUCKET, 1600], layout=layout)
        updates = runner.stream(prompts, NEW)
        next(updates)
        _, table, pages = steps[0]
        cached = table[: 2 * KV_BLOCK_SIZE // KERNEL_BLOCK_SIZE].tolist()
        assert KV_BLOCKS // 5 in {page // 5 for page in cached}
        before = [cache[cached].view(torch.uint8) for cache in pages]
        list(updates)
        assert [live for live, *_ in steps] == [requests] * NEW

        def agrees(request, prompt, lone):
            found = logits(request, prompt, range(NEW))
            return torch.allclose(found, lone, rtol=0, atol=2e-5 * float(lone.abs().max()))

        after = [cache[cached].view(torch.uint8) for cache in pages]
        held = {
            "logits": all(map(agrees, range(requests), prompts, expected)),
            "bytes": all(map(torch.equal, before, after)),
        }
        monkeypatch.setattr(Attention, "run", attend)
        runner.generate([FOLLOW_UP], NEW)
        assert runner.stats["cached_tokens"] == 2 * KV_BLOCK_SIZE
        return held | {"prefix hit": agrees(0, FOLLOW_UP, expected[-1])}

    return run


ALL_HOLD = {"logits": True, "bytes": True, "prefix hit": True}
both_layouts = pytest.mark.parametrize("shared", [False, True], ids=["split", "shared"])


@both_layouts
@pytest.mark.parametrize("requests", [3, 5, 7])
def test_nan_padding_touches_nothing(needle, requests, shared):
    assert needle(requests, shared) == ALL_HOLD


@both_layouts
def test_padding_may_be_written_to_the_pad_block(needle, shared):
    assert needle(3, shared, pad_block="pad_block") == ALL_HOLD


@both_layouts
def test_it_fails_if_nan_padding_is_written_to_kernel_block_kv_blocks(needle, shared):
    with pytest.raises(ValueError, match=r"a logit of nan for prompts\[0\]"):
        needle(7, shared, pad_block="kv_blocks")


@both_layouts
def test_each_property_fails_if_finite_padding_is_written_there(needle, shared):
    assert needle(3, shared, 1.0, pad_block="kv_blocks") == dict.fromkeys(ALL_HOLD, False)
