"""No op or drop-in loses what torch records on a tensor: gradients, tangents, signs, versions."""

import pytest
import torch
from torch.autograd import forward_ad

import octavo
import test_ops
from octavo import ops
from octavo.compat import fla, flash_attn, flash_mla, vllm
from test_ops import TOKENS, copied, integers, normal


def planned(case, shape, *written, **options):
    arguments, plan, _ = case(**options)
    arguments["scratch"] = torch.empty(plan.scratch_bytes, dtype=torch.uint8)
    arguments["out"] = torch.zeros(TOKENS, *shape)
    if "lse" in written:
        arguments["lse"] = torch.zeros(TOKENS, shape[0])
    return getattr(torch.ops.octavo, case.__name__), arguments, ("out", *written)


def normals(**shapes):
    return {name: normal(*shape) for name, shape in shapes.items()}


def merge_states(out, lse):
    return ops.merge_states([normal(3, 4, 8), out], [normal(3, 4), lse])


def attention(**options):
    return planned(test_ops.attention, (4, 8), "lse", **options)


def append_kv():
    arguments = normals(k=(3, 2, 16), v=(3, 2, 8), k_cache=(3, 4, 2, 16), v_cache=(3, 4, 2, 8))
    return ops.append_kv, arguments | {"slots": integers([9, -1, 2])}, ("k_cache", "v_cache")


def with_kvcache(dim):
    arguments = normals(q=(1, 2, 2, dim), k=(1, 2, 2, dim), v=(1, 2, 2, dim), alibi_slopes=(2,))
    arguments |= normals(k_cache=(1, 5, 2, dim), v_cache=(1, 5, 2, dim))
    arguments |= normals(rotary_cos=(5, 2), rotary_sin=(5, 2)) | SCALARS | {"cache_seqlens": 1}
    return flash_attn.flash_attn_with_kvcache, arguments, ("k_cache", "v_cache")


def vllm_attention(function, sinks, **options):
    arguments = normals(q=(3, 2, 8), out=(3, 2, 8), alibi_slopes=(2,), **{sinks: (2,)}) | SCALARS
    arguments |= {name: normal(1, 4, 2, 8).to(FP8) for name in "kv"}
    arguments |= dict.fromkeys(("k_descale", "v_descale"), torch.tensor([[0.5, 2]]))
    arguments["q_descale"] = None
    arguments |= {"cu_seqlens_q": CU, "seqused_k": integers([4]), "block_table": integers([[0]])}
    return function, arguments | LONGEST | options, ("out",)


def sparse_decode():
    arguments = normals(q=(1, 1, 2, 576), attn_sink=(2,)) | {"softmax_scale": torch.tensor(0.1)}
    arguments |= dict.fromkeys(("block_table", "cache_seqlens", "tile_scheduler_metadata"))
    records = torch.empty(1, 2, 656, dtype=torch.uint8)
    octavo.append_mla(normal(2, 576), records, [0, 1], kv_format="fp8_ds_mla")
    arguments |= dict.fromkeys(("k_cache", "extra_k_cache"), records.view(FP8)[:, :, None])
    arguments |= dict.fromkeys(("indices", "extra_indices_in_kvcache"), integers([[[0, 1]]]))
    options = {"head_dim_v": 512, "is_fp8_kvcache": True}
    return flash_mla.flash_mla_with_kvcache, arguments | options, ()


FP8, CU = torch.float8_e4m3fn, integers([0, 3])
LONGEST = {"max_seqlen_q": 3, "max_seqlen_k": 4}
SCALARS = {"softmax_scale": torch.tensor(0.3), "softcap": torch.tensor(2.0)}
# Each gives a function, its arguments, and the names of those that it writes.
OPS = {
    "attention": lambda: attention(sinks=normal(4), alibi_slopes=normal(4)),
    "mla_attention": lambda: planned(test_ops.mla_attention, (3, 16), "lse"),
    "gated_delta_rule": lambda: planned(test_ops.gated_delta_rule, (2, 8), "state"),
    "mamba2_scan": lambda: planned(test_ops.mamba2_scan, (2, 8), "state"),
    "causal_conv1d": lambda: planned(test_ops.causal_conv1d, (6,), "state"),
    "linear": lambda: (
        ops.linear,
        normals(x=(3, 8), weight=(5, 8), out=(3, 5), bias=(5,)),
        ("out",),
    ),
    "append_kv": append_kv,
    "append_mla": lambda: (
        ops.append_mla,
        normals(kv=(3, 24), kv_cache=(3, 4, 24)) | {"slots": integers([9, -1, 2])},
        ("kv_cache",),
    ),
    "merge_states": lambda: (merge_states, normals(out=(3, 4, 8), lse=(3, 4)), ()),
}
DROP_INS = {
    "flash_attn_func": lambda: (
        flash_attn.flash_attn_func,
        normals(q=(2, 3, 2, 8), k=(2, 4, 2, 8), v=(2, 4, 2, 8), alibi_slopes=(2, 2)) | SCALARS,
        (),
    ),
    "flash_attn_varlen_func": lambda: (
        flash_attn.flash_attn_varlen_func,
        normals(q=(3, 2, 8), k=(3, 2, 8), v=(3, 2, 8))
        | {"cu_seqlens_q": CU, "cu_seqlens_k": CU, **LONGEST},
        (),
    ),
    "flash_attn_with_kvcache": lambda: with_kvcache(8),
    "flash_attn_with_kvcache, padded heads": lambda: with_kvcache(5),
    "vllm.flash_attn_varlen_func": lambda: vllm_attention(vllm.flash_attn_varlen_func, "s_aux"),
    "unified_attention": lambda: vllm_attention(
        vllm.unified_attention, "sinks", causal=True, window_size=(-1, -1)
    ),
    "reshape_and_cache_flash": lambda: (
        vllm.reshape_and_cache_flash,
        normals(key=(1, 2, 8), value=(1, 2, 8))
        | dict.fromkeys(("k_scale", "v_scale"), torch.tensor([0.5, 2]))
        | {name: normal(1, 4, 2, 8).to(FP8) for name in ("key_cache", "value_cache")}
        | {"slot_mapping": integers([2]), "kv_cache_dtype": "fp8"},
        ("key_cache", "value_cache"),
    ),
    "merge_attn_states": lambda: (
        vllm.merge_attn_states,
        normals(output=(3, 2, 8), prefix_output=(3, 2, 8), prefix_lse=(2, 3), output_lse=(2, 3))
        | {"suffix_output": normal(3, 2, 8) + 1, "suffix_lse": normal(2, 3) + 1},
        ("output", "output_lse"),
    ),
    "dense flash_mla_with_kvcache": lambda: (
        flash_mla.flash_mla_with_kvcache,
        normals(q=(1, 1, 2, 24), k_cache=(1, 4, 1, 24))
        | {"block_table": integers([[0]]), "cache_seqlens": integers([4]), "head_dim_v": 16}
        | {"tile_scheduler_metadata": None},
        (),
    ),
    "sparse flash_mla_with_kvcache": sparse_decode,
    "flash_mla_sparse_fwd": lambda: (
        flash_mla.flash_mla_sparse_fwd,
        normals(q=(1, 2, 24), kv=(4, 1, 24), attn_sink=(2,))
        | {"indices": integers([[[0, 3]]]), "sm_scale": torch.tensor(0.2), "d_v": 16},
        (),
    ),
    "chunk_gated_delta_rule": lambda: (
        fla.chunk_gated_delta_rule,
        normals(q=(1, 3, 2, 8), k=(1, 3, 2, 8), v=(1, 3, 2, 8), g=(1, 3, 2), beta=(1, 3, 2))
        | normals(initial_state=(1, 2, 8, 8), A_log=(2,), dt_bias=(2,))
        | {"scale": torch.tensor(0.5), "use_gate_in_kernel": True, "output_final_state": True},
        (),
    ),
}
CALLS = OPS | DROP_INS
PURE_OUTPUTS = ("out", "lse", "output", "output_lse")


def float_inputs(arguments, written):
    return [
        name
        for name, x in arguments.items()
        if torch.is_tensor(x) and x.is_floating_point()
        if name not in written or name not in PURE_OUTPUTS
    ]


def results(function, arguments, written):
    returned = function(**arguments)
    returned = returned if isinstance(returned, tuple) else (returned,)
    return [x for x in (*returned, *(arguments[name] for name in written)) if x is not None]


def tracked(tensor):
    """A copy that requires grad, but is no leaf, so that it may be written."""
    return tensor.clone().requires_grad_().clone()


def same(first, second):
    return all(x.float().equal(y.float()) for x, y in zip(first, second, strict=True))


@pytest.mark.parametrize("call", OPS)
def test_an_op_runs_forward_with_grad_and_raises_in_backward(call):
    function, arguments, written = OPS[call]()
    expected = results(function, copied(arguments), written)
    for name in float_inputs(arguments, written):
        found = results(function, copied(arguments) | {name: tracked(arguments[name])}, written)
        assert same(found, expected)
        for result in found:
            with pytest.raises(ValueError, match=rf"{call}: {name}(s\[1\])? requires grad"):
                result.sum().backward()


@pytest.mark.parametrize("call", DROP_INS)
def test_a_drop_in_refuses_an_input_that_requires_grad(call):
    function, arguments, written = DROP_INS[call]()
    for name in set(float_inputs(arguments, written)) - {"attn_sink"}:
        given = copied(arguments) | {name: tracked(arguments[name])}
        with pytest.raises(ValueError, match="requires grad"):
            function(**given)
        assert same([given[x] for x in written], [arguments[x] for x in written]), name


def test_flash_mla_applies_its_sink_in_torch_so_the_sink_has_derivatives():
    function, arguments, _ = DROP_INS["flash_mla_sparse_fwd"]()
    out, _, lse = function(**arguments)
    sink = arguments["attn_sink"]
    slope = -out * torch.sigmoid(sink - lse)[..., None]
    learned = sink.clone().requires_grad_()
    function(**arguments | {"attn_sink": learned})[0].sum().backward()
    torch.testing.assert_close(learned.grad, slope.sum((0, 2)))
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(sink, torch.ones(2))
        tangent = forward_ad.unpack_dual(function(**arguments | {"attn_sink": dual})[0]).tangent
    torch.testing.assert_close(tangent, slope)


@pytest.mark.parametrize("call", CALLS)
def test_a_tangent_is_refused(call):
    function, arguments, written = CALLS[call]()
    for name in set(float_inputs(arguments, written)) - {"attn_sink"}:
        given = copied(arguments)
        with forward_ad.dual_level(), torch.no_grad():
            given[name] = forward_ad.make_dual(given[name], given[name].clone())
            with pytest.raises(ValueError, match="tangent"):
                function(**given)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("call", CALLS)
def test_inference_takes_weights_and_bumps_the_version_of_what_it_writes(call, mode):
    function, arguments, written = CALLS[call]()
    expected = results(function, copied(arguments), written)
    given = copied(arguments)
    for name in float_inputs(arguments, written):
        given[name].requires_grad_()
    versions = {name: x._version for name, x in given.items() if torch.is_tensor(x)}
    with mode():
        assert same(results(function, given, written), expected)
    changed = {name for name, version in versions.items() if given[name]._version > version}
    assert changed - {"scratch"} == set(written)


@pytest.mark.parametrize("call", CALLS)
def test_a_lazily_negated_tensor_is_read_with_its_sign_or_refused(call):
    function, arguments, written = CALLS[call]()
    expected = results(function, copied(arguments), written)
    for name, x in arguments.items():
        if not torch.is_tensor(x) or x.dtype != torch.float32:
            continue
        given = copied(arguments) | {name: (-x)._neg_view()}
        try:
            found = results(function, given, written)
        except ValueError as error:
            found = str(error)
        assert "negative bit" in found if isinstance(found, str) else same(found, expected), name


def test_the_indexer_has_no_gradient_to_lose():
    arguments, plan, sizes = test_ops.indexer_topk()
    expected = octavo.indexer_topk(**arguments, **sizes)
    out, scratch = torch.empty_like(expected), torch.empty(plan.scratch_bytes, dtype=torch.uint8)
    ops.indexer_topk(**arguments | {"q": tracked(arguments["q"])}, scratch=scratch, out=out)
    assert out.equal(expected)


def test_a_leaf_that_requires_grad_is_not_written():
    function, arguments, _ = append_kv()
    before = arguments["v_cache"].clone()
    arguments["v_cache"].requires_grad_()
    with pytest.raises(ValueError, match="v_cache requires grad, but is written in place"):
        function(**arguments)
    assert arguments["v_cache"].equal(before)


class Layer(torch.nn.Module):
    """Only the keys are learned, so the gradient's way leads through the cache."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(normal(16))

    def forward(self, x, k_cache, v_cache, query_lens, kv_lens, block_table, scratch):
        slots = ops.batch_slots(query_lens, kv_lens, block_table, block_size=4, tokens=TOKENS)
        ops.append_kv(x[:, :2] * self.weight, x[:, 2:], k_cache, v_cache, slots)
        out = torch.empty_like(x)
        ops.attention(x, k_cache, v_cache, query_lens, kv_lens, block_table, scratch, out)
        return out + self.weight


def layer_inputs(unbound=False):
    plan = test_ops.paged_plan(octavo.AttentionSpec(4, 2, 16, 4))
    caches = [x if unbound else x.clone() for x in normal(2, 3, 4, 2, 16)]
    scratch = torch.empty(plan.scratch_bytes, dtype=torch.uint8)
    return normal(TOKENS, 4, 16), *caches, *test_ops.pages().values(), scratch


TRACERS = {
    "eager": lambda layer: layer,
    "aot_eager": lambda layer: torch.compile(layer, fullgraph=True, backend="aot_eager"),
    "export": lambda layer: torch.export.export(layer, layer_inputs()).module(),
    "inductor": lambda layer: torch.compile(layer, fullgraph=True),
}


@pytest.mark.parametrize(
    ("tracer", "unbound"),
    [
        ("eager", False),
        ("eager", True),
        ("aot_eager", False),
        pytest.param("export", False, marks=pytest.mark.slow),
        pytest.param("inductor", False, marks=pytest.mark.slow),
    ],
)
def test_a_layer_runs_step_after_step_with_grad_enabled_but_not_backward(tracer, unbound):
    layer, inputs = Layer(), layer_inputs(unbound)
    with torch.no_grad():
        expected = layer(*layer_inputs())
    traced = TRACERS[tracer](layer)
    for _ in range(2):
        out = traced(*inputs)
        torch.testing.assert_close(out, expected)
    with pytest.raises(ValueError, match="requires grad, but Octavo has no backward pass"):
        out.sum().backward()
