"""On the CPU, `bind` finds the requests whose tables start alike, and no bit changes for it."""

import itertools
import math
import random
from dataclasses import replace

import pytest
import torch

import octavo
from draws import seeds
from support import DTYPES, WILD_PAGE, poisoned, raw
from test_one_order import NAN, SEGMENT, Layer, Served, differing, draw_layer, left_padded, seeded

MLA = {"kind": "mla", "heads": (8, 1), "dims": (576, 512), "dtype": torch.bfloat16}


def after(layer, *prefixes, own=20, query_len=1, **rules):
    """A request whose keys are these, and then some of its own."""
    keys = torch.cat([*prefixes, layer.keys(own + query_len)])
    return layer.request(query_len, keys, **rules)


def shared_keys(binding):
    return [sequence["shared_keys"] for sequence in binding.describe()["sequences"]]


def assert_same_bits(step, other):
    for seq in range(len(step.seqs)):
        assert not differing(step.token_bits(seq), other.token_bits(seq)), f"sequence {seq}"


def serve_both_ways(layer, requests, threads=(1, 5), **options):
    """Compares shared pages with private copies. Returns what was shared, and the step."""
    private = Served(layer, requests, **options)
    binding = private.bind()
    assert not any(shared_keys(binding))
    private.run(binding)
    step, found = Served(layer, requests, share=True, **options), []
    for count in threads:
        octavo.set_num_threads(count)
        binding = step.bind()
        found.append(shared_keys(binding))
        for x in (step.out, step.lse):
            x.view(torch.uint8).fill_(0xFF)
        assert_same_bits(step.run(binding), private)
    assert found == [found[0]] * len(found)
    return found[0], step


def family(layer, query_lens=(1, 1, 5, 3), length=2 * SEGMENT + 100):
    prefix = layer.keys(length)
    return [after(layer, prefix, own=7 + 30 * i, query_len=n) for i, n in enumerate(query_lens)]


@pytest.mark.parametrize(
    "options",
    [
        *({"dtype": dtype} for dtype in DTYPES),
        {"dtype": torch.bfloat16, "out_dtype": None, "heads": (8, 2), "dims": (128, 128)},
        {"heads": (3, 3), "dims": (72, 40)},
        {"alibi_slopes": [0.5, 0.1, 0.01, 0.001]},
        {"sinks": [-3.0, 0.0, 5.0, 20.0], "softcap": 10.0},
        {"kv_format": "fp8_e4m3", "dtype": torch.bfloat16, "k_scale": 0.1, "v_scale": [0.5, 2.0]},
        {"kv_format": "nvfp4"},
        {"kv_format": "k8v4"},
        MLA,
        MLA | {"kv_format": "fp8_ds_mla", "out_dtype": None},
        MLA | {"dims": (40, 32), "dtype": torch.float32},
    ],
    ids=str,
)
def test_decode_and_verify_share_a_prefix(options):
    layer = Layer(**options)
    found, step = serve_both_ways(layer, family(layer))
    assert found == [2 * SEGMENT] * 4
    step.check_roughly(2)


def test_short_prefills_trees_and_other_masks_share():
    layer = Layer()
    requests = family(layer, (40, 7, 9, 12, 4))
    requests[1].parents = [-1, 0, 0, 1, 2, 2, 0]
    requests[2].causal = False
    requests[3].ranges = ((requests[3].start - 200, requests[3].start + 5),)
    requests[4].start += 30  # Past its keys.
    assert serve_both_ways(layer, requests)[0] == [2 * SEGMENT] * 5


@pytest.mark.parametrize("block_size", [1, 7, 48, 100, 512, 600, 1500])
def test_only_whole_segments_in_equal_pages_are_shared(block_size):
    layer = Layer(dims=(8, 8))
    for length in (SEGMENT - 1, SEGMENT, 2 * SEGMENT - 1, 3 * SEGMENT + 10):
        prefix = layer.keys(length)
        requests = [after(layer, prefix, torch.tensor([i]), own=600) for i in range(2)]
        expected = length // block_size * block_size // SEGMENT * SEGMENT
        assert serve_both_ways(layer, requests, block_size=block_size)[0] == [expected] * 2


def test_prefixes_nest_in_any_order():
    layer, rng = Layer(dims=(16, 16)), random.Random(0)
    trunk, branch, other = (layer.keys(n * SEGMENT) for n in (7, 2, 1))
    # One request leaves the trunk after each segment, and two leave it together by a branch.
    cases = [(after(layer, trunk[: n * SEGMENT], own=530), min(n, 6)) for n in range(8)]
    cases += [(after(layer, trunk[: 3 * SEGMENT], branch, query_len=n), 5) for n in (1, 4)]
    cases += [(after(layer, other), 1) for _ in range(2)]
    for _ in range(3):
        rng.shuffle(cases)
        found, _ = serve_both_ways(layer, [request for request, _ in cases])
        assert found == [segments * SEGMENT for _, segments in cases]


def test_pages_that_agree_only_after_a_difference_are_not_shared():
    layer = Layer(dims=(8, 8))
    for column in (32, 47, 63):
        step = Served(layer, family(layer, (1, 1), 3 * SEGMENT), share=True)
        step.table[1, column] = step.table[1, 0]
        binding = step.bind()
        assert shared_keys(binding) == [SEGMENT] * 2
        bits = step.run(binding).bits(1)
        caches = step.pages
        alone = octavo.attention(step.q[1:], *caches, [1], step.kv_lens[1:], step.table[1:])
        assert raw(alone) == bits[0]


def test_a_segment_is_shared_only_if_all_queries_see_it_wholly():
    layer = Layer(dims=(8, 8))
    whole = layer.request(300, 3 * SEGMENT + 16)
    long = whole.piece(whole.end - 1, whole.end)
    for first, segments in ((3 * SEGMENT - 2, 2), (3 * SEGMENT - 1, 3)):
        found, _ = serve_both_ways(layer, [whole.piece(first, first + 5), long])
        assert found == [segments * SEGMENT] * 2


@pytest.mark.parametrize(
    ("options", "rows"), [({"dims": (128, 128), "dtype": torch.bfloat16}, 240), (MLA, 48)], ids=str
)
def test_a_request_that_fills_a_tile_reads_for_itself(options, rows):
    layer = Layer(**options | {"heads": (4, 1)})
    requests = family(layer, (rows // 4, rows // 4 - 1, 1), SEGMENT)
    assert serve_both_ways(layer, requests)[0] == [0, SEGMENT, SEGMENT]


def test_more_rows_than_a_tile_holds_share_one_prefix():
    layer = Layer(heads=(7, 1), dims=(16, 16), dtype=torch.bfloat16)
    prefix = layer.keys(SEGMENT)
    requests = [after(layer, prefix, query_len=1 + i % 5) for i in range(50)]
    assert serve_both_ways(layer, requests)[0] == [SEGMENT] * 50


def test_segments_count_from_kv_starts_which_must_be_equal():
    layer = Layer(dims=(16, 16))
    prefix = layer.keys(2 * SEGMENT + 48)
    starts = {0: 2 * SEGMENT, 37: 2 * SEGMENT, 49: SEGMENT, 561: 0}
    requests = [after(layer, prefix, kv_start=start) for start in [*starts, *starts, 38]]
    assert serve_both_ways(layer, requests)[0] == [*starts.values(), *starts.values(), 0]


@pytest.mark.parametrize("shard", [(0, 2, 1), (2, 3, 16)], ids=str)
@pytest.mark.parametrize("options", [{"alibi_slopes": [0.1, 0.01, 0.001, 0]}, MLA], ids=str)
def test_a_shard_shares_its_own_keys(options, shard):
    layer = Layer(**options | {"dims": (40, 32)}, shard=shard)
    found, step = serve_both_ways(layer, family(layer, length=(2 * SEGMENT + 32) * shard[1]))
    assert found == [2 * SEGMENT] * 4
    step.check_roughly(2)


@pytest.mark.parametrize("junk", [-1, 0, WILD_PAGE])
def test_windows_share_if_they_start_in_one_segment(junk):
    layer = Layer(dims=(16, 16), window=1500)
    prefix = layer.keys(4 * SEGMENT + 16)
    # The windows start in the second segment, each after other freed pages, but the last one's.
    requests = [after(layer, prefix, own=n, query_len=1 + n % 4) for n in (3, 100, 301, 600)]
    found, step = serve_both_ways(layer, requests, junk=junk)
    assert (step.table[:, :32] == junk).all()
    assert found == [2 * SEGMENT] * 3 + [0]


def test_freed_entries_never_count():
    layer = Layer(dims=(8, 8), window=1500)
    # They are equal here, and lead to a live page, but nothing else is.
    strangers = [layer.request(1, 5 * SEGMENT + 100) for _ in range(2)]
    assert serve_both_ways(layer, strangers, junk=0)[0] == [0, 0]

    # Here only they differ, and they change after bind.
    found, step = serve_both_ways(layer, family(layer, (1, 1), 4 * SEGMENT + 100))
    bits, freed = [step.bits(0), step.bits(1)], step.table == WILD_PAGE
    step.table[freed] = torch.arange(int(freed.sum()), dtype=torch.int32)
    binding = step.bind()
    assert shared_keys(binding) == found == [2 * SEGMENT] * 2
    step.table[freed] = -step.table[freed]
    step.run(binding)
    assert [step.bits(0), step.bits(1)] == bits


def test_entries_past_a_sequence_never_count():
    layer = Layer(dims=(8, 8))
    prefix = layer.keys(4 * SEGMENT)
    step = Served(layer, [after(layer, prefix), layer.request(1, prefix[:1008])], share=True)
    bits = step.run().bits(1)
    step.table[1] = step.table[0]
    binding = step.bind()
    assert shared_keys(binding) == [SEGMENT] * 2
    assert step.run(binding).bits(1) == bits


@pytest.mark.parametrize(
    ("query_lens", "num_seqs"), [([0, 1, 0], None), ([1, 1, 1], 1), ([0, 1, 1], 2)], ids=str
)
def test_padding_sequences_never_count(query_lens, num_seqs):
    layer = Layer(dims=(8, 8))
    step = Served(layer, [layer.request(1, 3 * SEGMENT)])
    bits, table = step.run().bits(0), step.table.repeat(3, 1)
    plan = step.plan(max_seqs=3, max_tokens=3)
    batch = octavo.Batch(query_lens, step.kv_lens * 3, table, num_seqs=num_seqs)
    binding = plan.bind(torch.empty(plan.scratch_bytes, dtype=torch.uint8), batch)
    assert shared_keys(binding) == [0]
    table[2] = WILD_PAGE
    assert step.run(binding).bits(0) == bits


def test_padding_between_sequences_does_not_part_them():
    layer = Layer(dims=(8, 8))
    step = Served(layer, family(layer, (1, 2)), share=True)
    expected, table = raw(step.run().out), step.table[[0, 0, 1]]
    table[1] = WILD_PAGE
    plan = step.plan(max_seqs=3)
    batch = octavo.Batch([1, 0, 2], [step.kv_lens[0], WILD_PAGE, step.kv_lens[1]], table)
    binding = plan.bind(torch.empty(plan.scratch_bytes, dtype=torch.uint8), batch)
    assert shared_keys(binding) == [2 * SEGMENT] * 2
    assert raw(step.run(binding).out) == expected


def spaced(table):
    return table.new_full((2 * len(table), table.shape[1] + 3), -1)[::2, 3:].copy_(table)


TABLES = {
    "int32": torch.Tensor.clone,
    "int64": torch.Tensor.long,
    "strided int32": spaced,
    "strided int64": lambda table: spaced(table.long()),
}


@pytest.mark.parametrize("form", [*TABLES, "lists", "one row for all"])
def test_any_form_of_table(form):
    layer = Layer(dims=(8, 8))
    whole = layer.request(3, 2 * SEGMENT + 32)
    requests = [whole.piece(p, p + 1, whole.end) for p in range(whole.start, whole.end)]
    _, step = serve_both_ways(layer, requests)
    expected = raw(step.out), raw(step.lse)
    others = {"lists": torch.Tensor.tolist, "one row for all": lambda x: x[:1].expand_as(x)}
    step.table = (TABLES | others)[form](step.table)
    binding = step.bind()
    assert shared_keys(binding) == [2 * SEGMENT] * 3
    step.run(binding)
    assert (raw(step.out), raw(step.lse)) == expected


@pytest.mark.parametrize("form", TABLES)
@pytest.mark.parametrize("options", [{}, MLA | {"dims": (40, 32)}], ids=["attention", "mla"])
def test_a_shared_entry_that_changes_after_bind_is_refused(options, form):
    layer = Layer(**options)
    trunk = layer.keys(3 * SEGMENT)
    requests = [after(layer, trunk[: n * SEGMENT]) for n in (3, 1, 3, 1)]
    # The last page that is shared is only partly so.
    _, clean = serve_both_ways(layer, requests, block_size=5, threads=[2])
    step = Served(layer, requests, block_size=5, share=True)
    step.table = TABLES[form](step.table)
    binding = step.bind()
    assert shared_keys(binding) == [2 * SEGMENT, 0, 2 * SEGMENT, 0]
    for seq, column in itertools.product((0, 2), (0, 102, 150, 204)):
        page = int(step.table[seq, column])
        step.table[seq, column] = step.table[seq, 1]
        with pytest.raises(ValueError, match="bind again"):
            step.run(binding)
        assert poisoned(step.out).all()
        assert poisoned(step.lse).all()
        step.table[seq, column] = page
    assert_same_bits(step.run(binding), clean)


def test_every_member_of_a_nested_group_is_checked():
    layer = Layer(dims=(8, 8))
    trunk, depths = layer.keys(3 * SEGMENT), (3, 1, 2, 3, 1)
    step = Served(layer, [after(layer, trunk[: n * SEGMENT]) for n in depths], share=True)
    binding = step.bind()
    for seq, depth in enumerate(depths):
        for column in range(31, 32 * depth, 32):
            page = int(step.table[seq, column])
            step.table[seq, column] = step.table[seq, 0]
            with pytest.raises(ValueError, match="bind again"):
                step.run(binding)
            step.table[seq, column] = page
    assert poisoned(step.out).all()


def test_a_private_entry_may_change_after_bind():
    layer = Layer(dims=(8, 8))
    step = Served(layer, family(layer, (1, 1)), share=True)
    binding = step.bind()
    before = step.run(binding).bits(1)
    step.table[1, 2 * SEGMENT // 16] = step.table[1, 0]
    changed = step.run(binding).bits(1)
    assert before != changed == step.run().bits(1)


def test_sparse_steps_share_nothing():
    layer = Layer("sparse", heads=(4, 1), dims=(40, 32), topk=2 * SEGMENT)
    requests = family(layer, (1, 1, 2))
    for request in requests:
        request.extra[:] = torch.arange(2 * SEGMENT)
    assert serve_both_ways(layer, requests)[0] == [0] * 3


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize(
    "options", [{}, {"dtype": torch.bfloat16, "out_dtype": None}, MLA | {"dims": (40, 32)}], ids=str
)
def test_a_poisoned_request_changes_no_other(options, poison):
    layer = Layer(**options)
    requests = family(layer, (1, 1, 3, 2, 1))
    clean = Served(layer, requests).run()
    requests[0].q[:] = poison
    requests[2].keys[-10:] = NAN
    for threads in (1, 5):
        octavo.set_num_threads(threads)
        step = Served(layer, requests, share=True)
        binding = step.bind()
        assert shared_keys(binding) == [2 * SEGMENT] * 5
        step.run(binding)
        assert all(step.out[step.rows(seq)].isnan().all() for seq in (0, 2))
        assert all(step.bits(seq) == clean.bits(seq) for seq in (1, 3, 4))


def test_a_batch_past_the_room_for_partial_results():
    """One partial result for each of its rows takes 32 MiB, and it needs at least two."""
    layer = Layer(heads=(32, 1), dims=(8, 512), dtype=torch.bfloat16, out_dtype=None)
    prefix = layer.keys(SEGMENT)
    requests = [after(layer, prefix, own=i % 9) for i in range(4)]
    expected = Served(layer, requests).run()
    step = Served(layer, requests, share=True)
    picks = torch.arange(512) % 4
    q, table, kv_lens = step.q[picks], step.table[picks], torch.tensor(step.kv_lens)[picks]
    plan = step.plan(max_seqs=512, max_tokens=512)
    scratch = step.memory.array(plan.scratch_bytes, dtype=torch.uint8)
    assert plan.scratch_bytes < 2 * q.shape[0] * q.shape[1] * 512 * 4
    binding = plan.bind(scratch, octavo.Batch([1] * 512, kv_lens, table))
    assert set(shared_keys(binding)) <= {0, SEGMENT}
    lse = torch.empty(512, 32)
    out = binding.run(q, *step.pages, lse=lse)
    step.memory.check_guards()
    assert (raw(out), raw(lse)) == (raw(expected.out[picks]), raw(expected.lse[picks]))


def sharable_keys(step):
    """For each sequence, its keys in segments that another sees as wholly, in the same pages."""
    segments = []
    for seq, seen in enumerate(step.seen):
        start, owned = step.kv_start(seq), step.owned(step.kv_lens[seq])
        by_all, first = seen.all(0)[owned], int(owned[:start].sum())
        pages = step.table[seq, torch.arange(len(by_all)) // step.spec.block_size]
        wholes = range(first, len(by_all) - SEGMENT + 1, SEGMENT)
        wholes = [j for j in wholes if by_all[j : j + SEGMENT].all()]
        segments.append({(start, j, raw(pages[j : j + SEGMENT])) for j in wholes})
    others = [set().union(*segments[:i], *segments[i + 1 :]) for i in range(len(segments))]
    return [SEGMENT * len(own & rest) for own, rest in zip(segments, others, strict=True)]


@pytest.mark.parametrize("kind", ["attention", "mla"])
def test_random_families(kind):
    for seed in seeds(16 if kind == "attention" else 5):
        with seeded(f"shared {kind}", seed) as rng:
            shard = rng.choice([(0, 1, 1)] * 5 + [(1, 2, 1)])
            layer = draw_layer(kind, rng, shard=shard)
            group, requests = layer.heads[0] // layer.heads[1], []
            contexts = [layer.keys(rng.randrange(500, 2200))]
            padding = rng.choice([0, 0, 1, 77])
            for _ in range(rng.randint(2, 6)):
                context = rng.choice(contexts)
                prefix = context[: rng.choice([len(context), rng.randrange(len(context))])]
                own, query_len = rng.choice([9, 9, 60, 600]), rng.choice([1, 1, 1, 2, 5, 11])
                request = after(layer, prefix, own=own, query_len=query_len)
                if rng.random() < 0.2:
                    tree = [-1, *(rng.randrange(node) for node in range(1, query_len))]
                    request = replace(request, parents=tree)
                else:
                    request.causal = rng.random() < 0.8
                contexts.append(request.keys[: request.start])
                requests.append(left_padded(layer, request, padding))
            rng.shuffle(requests)
            options = {"block_size": rng.choice([1, 5, 16, 48, 128]), "junk": rng.choice([-1, 0])}
            found, step = serve_both_ways(layer, requests, [rng.choice([1, 2, 7])], **options)
            most = sharable_keys(step)
            assert all(n % SEGMENT == 0 and n <= m for n, m in zip(found, most, strict=True))
            from_the_start = not {"window", "chunk"} & layer.variant.keys()
            if from_the_start and max(step.query_lens) * group < 48:
                assert found == most
