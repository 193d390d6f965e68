"""vLLM's own Attention layer, metadata and cache views give the bits of a checked direct call."""

import itertools

import pytest
import torch
import vllm
from vllm.config import CacheConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention, EncoderOnlyAttention
from vllm.model_executor.layers.attention.chunked_local_attention import ChunkedLocalAttention
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheLayout,
    KVCacheTensor,
    compute_layout_strides,
    create_kv_cache_views,
)

from octavo._integrations.vllm_backend import OctavoBackend
from support import DTYPES, WILD_PAGE, Step, raw

# Decode, verify, a prompt, a prompt's later chunk, and two requests that a graph added as padding.
MIXED = [(1, 700), (4, 50), (33, 33), (20, 90), (0, 0), (0, 0)]
SLOPES = [0.5, 0.25, 0.125, 0.0625]
SINKS = torch.tensor([-1, 0, 0.5, 3])


class Worker:
    """What a vLLM worker does around its attention layers."""

    def __init__(self, model_folder, dtype=torch.float32, cache_dtype="auto"):
        self.config = VllmConfig(
            model_config=ModelConfig(model_folder, dtype=dtype, skip_tokenizer_init=True),
            cache_config=CacheConfig(block_size=16, cache_dtype=cache_dtype),
        )

    def layer(self, step, kind=Attention, layout=KVCacheLayout.LBNHC, **options):
        """A layer whose cache holds the step's context, after a null block full of NaN."""
        config, spec = self.config, step.spec
        name = f"layers.{len(config.compilation_config.static_forward_context)}.attn"
        with set_current_vllm_config(config), set_default_torch_dtype(step.q.dtype):
            layer = kind(
                spec.q_heads,
                spec.head_dim,
                spec.head_dim**-0.5,
                num_kv_heads=spec.kv_heads,
                cache_config=config.cache_config,
                prefix=name,
                **options,
            )
        assert issubclass(layer.attn_backend, OctavoBackend)
        layer.page = AttentionSpec(
            block_size=spec.block_size,
            num_kv_heads=spec.kv_heads,
            head_size=spec.head_dim,
            head_size_v=spec.v_head_dim,
            dtype=layer.kv_cache_torch_dtype,
        )
        if kind is not EncoderOnlyAttention:
            blocks, layers = step.blocks + 1, ["another", name]
            size = len(layers) * blocks * layer.page.page_size_bytes
            strides = compute_layout_strides(layer.page, blocks, len(layers), layout)
            tensor = KVCacheTensor(
                size=size, layers=layers, layer_stride=strides[0], block_stride=strides[1]
            )
            memory = torch.full((size,), -1, dtype=torch.int8)
            layer.kv_cache = create_kv_cache_views(memory, layer.page, blocks, layout, tensor)[1]
            step.erase_own_keys()
            pages = [x.view(layer.kv_cache.dtype) for x in (step.k_cache, step.v_cache)]
            layer.kv_cache[1:] = torch.cat(pages, -1).transpose(1, 2)
        return layer

    def metadata(self, step, layer):
        """With vLLM's padding: slots of -1, and the null block for every unused table entry."""
        starts = torch.tensor([0, *itertools.accumulate(step.query_lens)], dtype=torch.int32)
        slots = torch.full((len(step.q),), -1)
        slots[: step.tokens] = torch.tensor(step.slots) + step.spec.block_size
        kv_lens = torch.tensor(step.kv_lens, dtype=torch.int32)
        common = CommonAttentionMetadata(
            query_start_loc=starts,
            query_start_loc_cpu=starts,
            seq_lens=kv_lens,
            seq_lens_cpu_upper_bound=kv_lens,
            num_reqs=len(step.seqs),
            num_actual_tokens=len(step.q),
            max_query_len=max(step.query_lens),
            max_seq_len=max(step.kv_lens),
            block_table_tensor=torch.where(step.table == WILD_PAGE, 0, step.table + 1),
            slot_mapping=slots,
            causal=step.causal if isinstance(step.causal, bool) else torch.tensor(step.causal),
            mm_req_doc_ranges=step.ranges and dict(enumerate(step.ranges)),
        )
        builder = layer.attn_backend.get_builder_cls()
        return builder(layer.page, [layer.layer_name], self.config, "cpu").build(0, common), slots

    def forward(self, step, layer, built=None):
        metadata, slots = built or self.metadata(step, layer)
        name = layer.layer_name
        with set_forward_context({name: metadata}, self.config, slot_mapping={name: slots}):
            return layer(step.q.flatten(1), step.k.flatten(1), step.v.flatten(1))


def checked(seqs=MIXED, **options):
    return Step(seqs, **options).run().check()


@pytest.mark.parametrize("layout", KVCacheLayout)
@pytest.mark.parametrize("dtype", DTYPES)
def test_padded_step_in_every_layout(model_folder, dtype, layout):
    worker, step = Worker(model_folder, dtype), checked(dtype=dtype)
    written = torch.cat([step.k_cache, step.v_cache], -1).transpose(1, 2)
    layer = worker.layer(step, layout=layout)
    assert raw(worker.forward(step, layer)) == raw(step.out)
    assert raw(layer.kv_cache[1:]) == raw(written)
    assert set(raw(layer.kv_cache[0])) == {0xFF}


RANGES = [[(0, 0)], [(0, 0)], [(2, 20)], [(72, 85)], [(0, 0)], [(0, 0)]]
VARIANTS = {
    "window": ({"window": 24}, {"per_layer_sliding_window": 24}),
    "softcap": ({"softcap": 2.0}, {"logits_soft_cap": 2.0}),
    "softcap of 0 is none": ({}, {"logits_soft_cap": 0.0}),
    "alibi": ({"alibi_slopes": SLOPES}, {"alibi_slopes": SLOPES}),
    "sinks": ({"sinks": SINKS}, {"sinks": torch.nn.Parameter(SINKS.bfloat16())}),
    "narrow values": ({"dims": (192, 128)}, {"head_size_v": 128}),
    "odd block size": ({"block_size": 33}, {}),
    "bidirectional": ({"causal": False, "window": 9}, {"per_layer_sliding_window": 9}),
    "causal by request": ({"causal": [True, False, False, True, True, True]}, {}),
    "images": ({"ranges": RANGES, "window": 8}, {"per_layer_sliding_window": 8}),
    "clamped images": (
        {"ranges": RANGES, "window": 8, "clamp_ranges": True},
        {"per_layer_sliding_window": 8, "mm_prefix_clamp_sliding_window": True},
    ),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variant(model_folder, name):
    ours, theirs = VARIANTS[name]
    worker, step = Worker(model_folder), checked(**ours)
    assert raw(worker.forward(step, worker.layer(step, **theirs))) == raw(step.out)


def test_gemma4_turns_image_ranges_off_for_a_full_layer(model_folder):
    worker, step, causal = Worker(model_folder), checked(ranges=RANGES), checked()
    assert raw(step.out) != raw(causal.out)
    if vllm.__version__.startswith("0.35."):
        layer = worker.layer(step)
        built = worker.metadata(step, layer)
        assert built[0].mm_prefix_range  # The model clears this field only if there is one.
        built[0].mm_prefix_range = None
    else:
        layer = worker.layer(step, use_mm_prefix=False)
        built = worker.metadata(step, layer)
    assert raw(worker.forward(step, layer, built)) == raw(causal.out)


@pytest.mark.parametrize("scales", [(0.5, 2.0), ([0.5, 0.25], [2.0, 0.125])])
def test_fp8(model_folder, scales):
    worker = Worker(model_folder, torch.bfloat16, cache_dtype="fp8")
    step = checked(dtype=torch.bfloat16, kv_scales=scales)
    layer = worker.layer(step)
    layer._k_scale, layer._v_scale = map(torch.tensor, scales)
    assert raw(worker.forward(step, layer)) == raw(step.out)


@pytest.mark.parametrize("window", [None, 9])
def test_encoder(model_folder, window):
    worker = Worker(model_folder)
    step = checked([(40, 40), (1, 1), (7, 7), (0, 0)], causal=False, window=window)
    layer = worker.layer(step, EncoderOnlyAttention, per_layer_sliding_window=window)
    assert raw(worker.forward(step, layer)) == raw(step.out)


def test_chunks_that_vllm_cuts_into_requests(model_folder):
    worker, step = Worker(model_folder), checked(MIXED[:4], chunk=32)
    layer = worker.layer(step, ChunkedLocalAttention, attention_chunk_size=32)
    torch.testing.assert_close(worker.forward(step, layer), step.out.flatten(1))


def test_layers_of_one_group_share_a_binding_only_if_alike(model_folder):
    worker, built = Worker(model_folder), None
    for window in (None, 24, None):
        step = checked(window=window)
        layer = worker.layer(step, per_layer_sliding_window=window)
        built = built or worker.metadata(step, layer)
        assert raw(worker.forward(step, layer, built)) == raw(step.out)
    assert len(built[0].bindings) == 2


def test_batch_invariant_mode(model_folder, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert OctavoBackend.supports_batch_invariance()
    worker, mixed = Worker(model_folder), Step(MIXED)
    together = worker.forward(mixed, worker.layer(mixed))
    for i, sequence in enumerate(MIXED[:4]):
        step = Step([sequence], page_seed=1)
        alone = worker.forward(step, worker.layer(step))
        assert raw(alone[step.rows(0)]) == raw(together[mixed.rows(i)])


def test_profiling_run_gives_zeros(model_folder):
    worker, step = Worker(model_folder), Step(MIXED)
    layer = worker.layer(step)
    layer.kv_cache = torch.tensor([])
    assert not any(raw(worker.forward(step, layer, (None, torch.zeros(len(step.q)).long()))))


def test_head_sizes():
    sizes = filter(OctavoBackend.supports_head_size, [4, 8, 80, 100, 576, 584])
    assert list(sizes) == [8, 80, 576]


def test_another_cache_dtype_is_refused(model_folder):
    with pytest.raises(ValueError, match="fp8_e5m2"):
        Worker(model_folder, cache_dtype="fp8_e5m2").layer(Step(MIXED))


@pytest.mark.parametrize("feature", ["R-SWA", "context parallelism"])
def test_what_the_cpu_platform_lets_through_is_refused(model_folder, monkeypatch, feature):
    worker, step = Worker(model_folder), Step(MIXED)
    layer = worker.layer(step)
    setting = {
        "R-SWA": (ModelConfig, "rswa_window", 64),
        "context parallelism": (worker.config.parallel_config, "decode_context_parallel_size", 2),
    }
    monkeypatch.setattr(*setting[feature])
    with pytest.raises(ValueError, match=f"does not support {feature}"):
        worker.metadata(step, layer)
