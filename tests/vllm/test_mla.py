"""vLLM's own MLAAttention layer, at 4 heads, gives the bits of a checked direct call."""

from types import SimpleNamespace

import pytest
import torch
from test_backend import MIXED, Worker
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.registry import AttentionBackendEnum

import octavo
from support import DTYPES, MlaStep, random_lists, raw

HEADS, LATENT, ROPE = 4, 512, 64


def mla_layer(worker, step, **options):
    """A layer whose absorbed weights are the identity, with a null block full of NaN."""
    config, dtype = worker.config, step.q.dtype
    kv_b_proj = torch.nn.Linear(LATENT, HEADS * 2 * LATENT, bias=False, dtype=dtype)
    kv_b_proj.weight.data = torch.eye(LATENT, dtype=dtype).repeat(HEADS * 2, 1)
    kv_b_proj.quant_method = None
    with set_current_vllm_config(config), set_default_torch_dtype(dtype), torch.no_grad():
        layer = MLAAttention(
            num_heads=HEADS,
            scale=step.options["scale"],
            qk_nope_head_dim=LATENT,
            qk_rope_head_dim=ROPE,
            v_head_dim=LATENT,
            q_lora_rank=None,
            kv_lora_rank=LATENT,
            kv_b_proj=kv_b_proj,
            cache_config=config.cache_config,
            prefix="layers.0.attn",
            **options,
        )
        layer.process_weights_after_loading()
    layer.page = None
    step.erase_own_keys()
    null_block = torch.full_like(step.kv_cache[:1].view(torch.uint8), 0xFF)
    layer.bind_kv_cache(torch.cat([null_block.view(step.kv_cache.dtype), step.kv_cache])[:, None])
    return layer


@torch.no_grad()
def check(worker, step, **options):
    step.run().check()
    written = step.kv_cache.clone()  # In a sparse step, it lacks the new rows that no list holds.
    octavo.append_mla(step.kv[: step.tokens], written, step.slots, kv_format=step.kv_format)
    layer = mla_layer(worker, step, **options)
    assert layer.attn_backend.get_name().startswith("OCTAVO_MLA")
    metadata, slots = worker.metadata(step, layer)
    name = layer.layer_name
    latent, rope = step.kv.split([LATENT, ROPE], dim=1)
    with set_forward_context({name: metadata}, worker.config, slot_mapping={name: slots}):
        out = layer(step.q, latent, rope[:, None], output_shape=(len(step.q), HEADS * LATENT))
    assert torch.equal(out, step.out.flatten(1))
    assert raw(layer.kv_cache[1:]) == raw(written)
    assert set(raw(layer.kv_cache[0])) == {0xFF}


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("dtype", DTYPES)
def test_dense(model_folder, dtype, causal):
    check(Worker(model_folder, dtype), MlaStep(MIXED, heads=HEADS, dtype=dtype, causal=causal))


@pytest.mark.parametrize("own_indexer", [True, False])
@pytest.mark.parametrize("cache_dtype", ["auto", "fp8_ds_mla"])
def test_sparse(model_folder, cache_dtype, own_indexer):
    kv_format = None if cache_dtype == "auto" else cache_dtype
    lists = random_lists(MIXED, 32)
    step = MlaStep(MIXED, heads=HEADS, dtype=torch.bfloat16, lists=lists, kv_format=kv_format)
    # vLLM's buffer has a row for each token of the largest step.
    buffer = {"topk_indices_buffer": step.indices.repeat(2, 1)}
    check(
        Worker(model_folder, torch.bfloat16, cache_dtype),
        step,
        use_sparse=True,
        # The CPU platform would refuse to choose a sparse back end.
        attn_backend=AttentionBackendEnum["OCTAVO_MLA_SPARSE"].get_class(),
        **({"indexer": SimpleNamespace(**buffer)} if own_indexer else buffer),
    )


@pytest.mark.parametrize(
    ("cache_dtype", "options", "message"),
    [("fp8", {}, "kv_cache_dtype is 'fp8'"), ("auto", {"sliding_window": 8}, "a sliding window")],
)
def test_refusals(model_folder, cache_dtype, options, message):
    worker, step = Worker(model_folder, cache_dtype=cache_dtype), MlaStep(MIXED, heads=HEADS)
    backend = AttentionBackendEnum["OCTAVO_MLA"].get_class()
    with pytest.raises(ValueError, match=message):
        mla_layer(worker, step, attn_backend=backend, **options)
