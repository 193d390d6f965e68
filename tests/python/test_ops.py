"""The torch custom ops, against the one-call forms."""

import re

import pytest
import torch

import octavo
from octavo import ops

TOKENS = 8  # Two of them are padding.


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def integers(values):
    return torch.tensor(values, dtype=torch.int32)


def pages():
    return {
        "query_lens": integers([5, 1]),
        "kv_lens": integers([7, 3]),
        "block_table": integers([[2, 0], [1, -1]]),
    }


def states():
    return {"query_lens": integers([5, 1]), "state_slots": integers([2, 0])}


def paged_plan(spec):
    return octavo.Plan(spec, num_blocks=3, max_tokens=TOKENS, max_seqs=2, max_kv_len=8)


def state_plan(spec):
    return octavo.Plan(spec, num_slots=3, max_tokens=TOKENS, max_seqs=2)


def attention(**options):
    arrays = {"q": normal(TOKENS, 4, 16), "k_cache": normal(3, 4, 2, 16)}
    arrays |= {"v_cache": normal(3, 4, 2, 8), **pages(), **options}
    return arrays, paged_plan(octavo.AttentionSpec(4, 2, 16, 4, v_head_dim=8)), {}


def mla_attention(topk=None):
    arrays = {"q": normal(TOKENS, 3, 24), "kv_cache": normal(3, 4, 24), **pages(), "scale": 0.3}
    if topk:
        arrays["indices"] = integers([[2, -1, 0]] * TOKENS)
    spec = octavo.MlaSpec(3, 4, "float32", head_dim=24, v_dim=16, topk=topk)
    return arrays, paged_plan(spec), {"v_dim": 16}


def indexer_topk():
    arrays = {"q": normal(TOKENS, 3, 16), "weights": normal(TOKENS, 3), "k_cache": normal(3, 4, 16)}
    spec = octavo.IndexerSpec(3, 16, 4, "float32", topk=4)
    return arrays | pages(), paged_plan(spec), {"topk": 4}


def sparse_attention():
    arrays, _, sizes = attention(indices=integers([[[0, -1], [0, 0]]] * TOKENS), index_block_size=4)
    spec = octavo.AttentionSpec(4, 2, 16, 4, v_head_dim=8, topk=2, index_block_size=4)
    return arrays, paged_plan(spec), sizes


def extra_mla_attention():
    arrays, _, sizes = mla_attention()
    options = {"window": 2, "compress_ratio": 2}
    arrays |= {"extra_kv_cache": normal(2, 3, 24), "extra_block_table": integers([[1], [0]])}
    arrays |= {"extra_indices": integers([[-1, 0]] * TOKENS), "sinks": normal(3), **options}
    spec = octavo.MlaSpec(3, 4, head_dim=24, v_dim=16, extra_topk=2, **options)
    return arrays, paged_plan(spec), sizes


def unweighted_indexer_topk(**options):
    arrays, _, sizes = indexer_topk()
    spec = octavo.IndexerSpec(3, 16, 4, topk=4, **options)
    plan = octavo.Plan(spec, num_blocks=3, max_tokens=TOKENS, max_seqs=2, max_kv_len=17)
    return arrays | {"weights": None, **options}, plan, sizes


def gated_delta_rule(decays=()):
    arrays = {"q": normal(TOKENS, 1, 16), "k": normal(TOKENS, 1, 16).flip(0)}
    arrays |= {"v": normal(TOKENS, 2, 8), "g": -normal(TOKENS, 2, *decays).abs()}
    arrays |= {"beta": normal(TOKENS, 2).sigmoid(), "state": normal(3, 2, 16, 8), **states()}
    arrays |= {"has_state": torch.tensor([True, False]), "scale": 0.5, "normalize_qk": True}
    return arrays, state_plan(octavo.GatedDeltaSpec(1, 2, 16, 8, "float32")), {}


def mamba2_scan():
    arrays = {"x": normal(TOKENS, 2, 8), "dt": normal(TOKENS, 2).abs(), "A": -normal(2).abs()}
    arrays |= {"B": normal(TOKENS, 1, 16), "C": normal(TOKENS, 1, 16).flip(0), "D": normal(2)}
    arrays |= {"state": normal(3, 2, 8, 16), **states()}
    return arrays, state_plan(octavo.Mamba2Spec(2, 1, 8, 16, "float32")), {}


def causal_conv1d():
    arrays = {"x": normal(TOKENS, 6), "weight": normal(6, 4), "state": normal(3, 3, 6), **states()}
    arrays |= {"bias": normal(6), "save_slots": integers([-1, 1, -1, -1, 2, 0, -1, -1])}
    return arrays | {"activation": "silu"}, state_plan(octavo.Conv1dSpec(6, 4, "float32")), {}


def copied(arguments):
    return {name: x.clone() if torch.is_tensor(x) else x for name, x in arguments.items()}


def check(name, arguments):
    """Pass opcheck, then run the op on these very arguments."""
    op = getattr(torch.ops.octavo, name).default
    schema = op._schema.arguments
    args = [arguments.get(a.name, a.default_value) for a in schema if not a.kwarg_only]
    kwargs = {a.name: arguments[a.name] for a in schema if a.kwarg_only and a.name in arguments}
    assert set(torch.library.opcheck(op, tuple(args), kwargs).values()) == {"SUCCESS"}
    return getattr(ops, name)(**arguments)


def assert_same_tensors(found, expected):
    for name, tensor in expected.items():
        assert not torch.is_tensor(tensor) or torch.equal(found[name], tensor), name


@pytest.mark.parametrize(
    ("case", "options"),
    [
        (attention, {}),
        (attention, {"scale": 0.1, "window": 3, "softcap": 2.0, "sinks": normal(4)}),
        (attention, {"chunk": 2, "chunk_lookback": 1, "causal": False, "alibi_slopes": normal(4)}),
        (attention, {"window": (2, 1), "causal": False}),
        (mla_attention, {}),
        (mla_attention, {"topk": 3}),
        (indexer_topk, {}),
        (sparse_attention, {}),
        (extra_mla_attention, {}),
        (unweighted_indexer_topk, {"compress_ratio": 2, "tail": True}),
        (unweighted_indexer_topk, {"index_block_size": 1, "local_blocks": 1}),
        (gated_delta_rule, {}),
        (gated_delta_rule, {"decays": (16,)}),
        (mamba2_scan, {}),
        (causal_conv1d, {}),
    ],
)
def test_an_op_on_a_plans_scratch_equals_its_one_call_form(case, options):
    name = re.sub("^(sparse|extra|unweighted)_", "", case.__name__)
    arguments, plan, sizes = case(**options)
    expected = copied(arguments)
    if name.endswith("attention"):
        out, lse = getattr(octavo, name)(**expected, **sizes, return_lse=True)
        results = {"out": out, "lse": lse}
    else:
        results = {"out": getattr(octavo, name)(**expected, **sizes)}
    arguments |= {key: torch.ones_like(result) for key, result in results.items()}
    check(name, arguments | {"scratch": torch.zeros(plan.scratch_bytes, dtype=torch.uint8)})
    assert_same_tensors(arguments, expected | results)


@pytest.mark.parametrize("name", ["append_kv", "append_mla"])
def test_an_append_equals_its_one_call_form(name):
    arguments = {"kv": normal(3, 24), "kv_cache": normal(3, 4, 24)}
    if name == "append_kv":
        arguments = {"k": normal(3, 2, 16), "v": normal(3, 2, 8), "kv_format": "fp8_e4m3"}
        arguments["k_cache"] = torch.zeros(3, 4, 2, 16, dtype=torch.uint8)
        arguments["v_cache"] = torch.zeros(3, 4, 2, 8, dtype=torch.uint8)
        arguments |= {"k_scale": torch.tensor([0.5, 2]), "v_scale": torch.tensor([3.0, 1])}
    arguments["slots"] = integers([9, -1, 2])
    expected = copied(arguments)
    getattr(octavo, name)(**expected)
    check(name, arguments)
    assert_same_tensors(arguments, expected)


@pytest.mark.parametrize(("window", "same"), [((-1, 1), (None, 1)), ([2, -1], (2, None))])
def test_minus_one_leaves_a_side_of_the_window_open(window, same):
    arguments, plan, _ = attention(causal=False)
    scratch, out = torch.empty(plan.scratch_bytes, dtype=torch.uint8), torch.empty(TOKENS, 4, 8)
    ops.attention(**arguments, scratch=scratch, out=out, window=window)
    assert torch.equal(out, octavo.attention(**arguments, window=same))


def test_batch_slots_are_where_a_binding_appends():
    batch = {"query_lens": integers([5, 0, 1]), "kv_lens": integers([7, -99, 3])}
    batch["block_table"] = integers([[2, 0], [-7, 99], [1, -1]])
    slots = check("batch_slots", batch | {"block_size": 4, "tokens": TOKENS})
    assert slots.tolist() == [10, 11, 0, 1, 2, 6, -1, -1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kv_lens": integers([7])}, r"kv_lens has shape \[1\], but must be \[seqs=2\]"),
        ({"kv_lens": integers([4, 3])}, r"kv_lens\[0\] is 4, but must count .* own 5 tokens"),
        ({"kv_lens": integers([9, 3])}, "is 9, but .* holds only 2 pages of 4 keys"),
        ({"query_lens": integers([5, -1])}, r"query_lens\[1\] is -1"),
        ({"kv_lens": integers([7, 5])}, r"block_table\[1\]\[1\] is -1, but a page that"),
        ({"block_table": torch.tensor([[2, 0], [2**62, 0]])}, rf"block_table\[1\]\[0\] is {2**62}"),
        ({"block_size": 0}, "block_size is 0, but must be from 1"),
        ({"tokens": 2**62}, f"tokens is {2**62}, but must be from 0 to {2**24}"),
        ({"tokens": 5}, r"sum\(query_lens\) is 6, but must be from 0 to 5"),
    ],
)
def test_batch_slots_refuses_a_token_that_has_no_slot(changes, message):
    with pytest.raises(ValueError, match=message):
        ops.batch_slots(**pages() | {"block_size": 4, "tokens": TOKENS} | changes)


def test_linear():
    arguments = {"x": normal(3, 8), "weight": normal(8, 5).T, "bias": normal(5)}
    out = torch.zeros(3, 5)
    check("linear", arguments | {"out": out})
    assert torch.equal(out, octavo.linear(**arguments))


def test_merge_states():
    parts = {"outs": [*normal(2, 3, 4, 8).clone()], "lses": [*normal(2, 3, 4).clone()]}
    assert all(map(torch.equal, check("merge_states", parts), octavo.merge_states(**parts)))


def test_a_traced_graph_keeps_a_write_before_the_read_that_needs_it():
    arguments, plan, _ = attention()
    caches = arguments["k_cache"], arguments["v_cache"]
    scratch = torch.empty(plan.scratch_bytes, dtype=torch.uint8)

    def step(k, v, slots):
        ops.append_kv(k, v, *caches, slots)
        out = torch.empty(TOKENS, 4, 8)
        ops.attention(**arguments, scratch=scratch, out=out)
        return out

    before = octavo.attention(**arguments)
    traced = torch.compile(step, fullgraph=True, backend="aot_eager")
    out = traced(normal(1, 2, 16), normal(1, 2, 8), integers([6]))
    assert torch.equal(out, octavo.attention(**arguments))
    assert not torch.equal(out, before)


def test_bad_arguments_are_named():
    arguments, _, _ = attention(scratch=torch.empty(8, dtype=torch.uint8), out=normal(TOKENS, 4, 8))
    with pytest.raises(ValueError, match="scratch has 8 bytes, but the plan needs"):
        ops.attention(**arguments)
    with pytest.raises(ValueError, match=r"q has shape \[8, 64\], but must have 3 dimensions"):
        ops.attention(**arguments | {"q": normal(TOKENS, 64)})
    with pytest.raises(TypeError, match=r"block_table is float32, but must be int32"):
        ops.batch_slots(**pages() | {"block_table": normal(2, 2)}, block_size=4, tokens=TOKENS)


def test_an_op_takes_rules_as_a_custom_op_does():
    table = torch.tensor([[2]])

    def slots(kv_lens):
        return ops.batch_slots(torch.tensor([1]), kv_lens, table, block_size=8, tokens=1)

    with torch.library._scoped_library("octavo", "FRAGMENT") as library:
        ops.batch_slots.register_vmap(
            lambda *args, **kwargs: (torch.full((2, 1), 7), 0), lib=library
        )
        assert torch.vmap(slots)(torch.tensor([[1], [2]])).tolist() == [[7], [7]]
