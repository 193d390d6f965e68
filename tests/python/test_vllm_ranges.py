"""Image ranges in the vLLM back end, over stand-ins for vLLM. tests/vllm has vLLM's own classes."""

import importlib.util
import logging
import sys
from types import SimpleNamespace
from typing import Generic, TypeVar

import pytest
import torch

CAUSAL, WITH_IMAGE = [0, 0.5, 1, 1.5, 2, 2.5], [0, 2, 2, 2, 2, 2.5]


class Base(Generic[TypeVar("Metadata")]):
    def __init__(self, *_):
        pass


def range_tensor(ranges, requests, device):
    return ranges and torch.tensor([ranges[i] for i in range(requests)], dtype=torch.int32)


@pytest.fixture
def load(monkeypatch):
    """Gives a fresh copy of the back end's module, as it is under a version of vLLM."""

    def under(version):
        kinds = ("DECODER", "ENCODER", "ENCODER_ONLY", "ENCODER_DECODER")
        names = SimpleNamespace(
            __version__=version,
            init_logger=lambda name: SimpleNamespace(info_once=logging.getLogger(name).info),
            AttentionType=SimpleNamespace(**{kind: kind.lower() for kind in kinds}),
            compute_mm_prefix_range_tensor=range_tensor,
            **dict.fromkeys(
                ("AttentionBackend", "AttentionImpl", "AttentionMetadataBuilder"), Base
            ),
            **dict.fromkeys(("AttentionLayer", "CommonAttentionMetadata", "VllmConfig"), object),
            **dict.fromkeys(("KVCacheLayout", "KVCacheSpec"), object),
        )
        modules = ("config", "logger", "v1.kv_cache_interface", "v1.attention.backend")
        for module in ("vllm", "vllm.v1.attention.backends.utils", *(f"vllm.{x}" for x in modules)):
            monkeypatch.setitem(sys.modules, module, names)
        spec = importlib.util.find_spec("octavo._integrations.vllm_backend")
        backend = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(backend)
        return backend.OctavoBackend

    return under


def build(backend, ranges=((1, 4),)):
    """A step of one request of 6 tokens."""
    config = SimpleNamespace(
        model_config=SimpleNamespace(rswa_window=None),
        parallel_config=SimpleNamespace(decode_context_parallel_size=1),
    )
    common = SimpleNamespace(
        query_start_loc=torch.tensor([0, 6]),
        seq_lens=torch.tensor([6]),
        block_table_tensor=torch.tensor([[0]]),
        num_reqs=1,
        num_actual_tokens=6,
        max_query_len=6,
        causal=True,
        mm_req_doc_ranges={0: list(ranges)},
    )
    return backend.get_builder_cls()(None, [], config, "cpu").build(0, common)


def mean_positions(backend, metadata, options=(), **attributes):
    """With queries of 0, each token gets the mean position of the keys that it sees."""
    impl, layer = backend.get_impl_cls()(1, 8, 1.0, **dict(options)), SimpleNamespace(**attributes)
    q, v = torch.zeros(6, 1, 8), torch.arange(6.0)[:, None, None].repeat(1, 1, 8)
    cache = torch.empty(1, 1, 8, 16)
    impl.do_kv_cache_update(layer, q, v, cache, torch.arange(6))
    out = impl.forward(layer, q, q, v, cache, metadata, torch.empty_like(q))
    return pytest.approx(out[:, 0, 0].tolist())


def test_vllm_0_35_clears_the_ranges_on_the_metadata(load):
    backend = load("0.35.0")
    metadata = build(backend)
    # In this version the layer's flag describes the model's config, and turns nothing off.
    assert mean_positions(backend, metadata, use_mm_prefix=False) == WITH_IMAGE
    assert metadata.mm_prefix_range == {0: [(1, 4)]}
    metadata.mm_prefix_range = None
    assert mean_positions(backend, metadata, use_mm_prefix=True) == CAUSAL


def test_from_vllm_0_36_layers_that_share_a_step_each_choose(load):
    backend = load("0.36.0")
    metadata = build(backend)
    for wanted, expected in ((True, WITH_IMAGE), (False, CAUSAL), (True, WITH_IMAGE)):
        assert mean_positions(backend, metadata, use_mm_prefix=wanted) == expected


def test_ranges_may_come_in_any_order(load):
    backend = load("0.36.0")
    assert mean_positions(backend, build(backend, [(3, 4), (0, 1)])) == [0.5, 0.5, 1, 2, 2, 2.5]


def test_an_encoder_keeps_its_window_inside_a_range(load):
    backend, options = load("0.36.0"), {"attn_type": "encoder_only", "sliding_window": 2}
    assert mean_positions(backend, build(backend), options) == [0.5, 1, 2, 3, 4, 4.5]


def test_a_layers_own_mask_function_is_refused(load):
    backend = load("0.36.0")
    with pytest.raises(ValueError, match="logical_mask_mod"):
        mean_positions(backend, build(backend), logical_mask_mod=lambda *_: True)
