"""What the indexer does only on a GPU: replay in a graph, and skip bad metadata."""

import pytest
import torch

import devices
from support import raw
from test_cuda import Resident, only_on, shifted, table_with
from test_indexer_variants import QWEN4, VariantStep

pytestmark = pytest.mark.cuda_only

SEQS = [(1, 600), (3, 170), (9, 145), (1, 5)]
BLOCKS = {"index_block_size": 16, "local_blocks": 1}
each_choice = pytest.mark.parametrize("choice", [{}, QWEN4, BLOCKS], ids=str)


def step_of(choice, **sizes):
    return VariantStep(SEQS, topk=4, choice=choice, **{"heads": 2} | sizes)


@each_choice
def test_a_graph_replays_for_later_batches(choice):
    step, clean = step_of(choice), step_of(choice).run().check()
    resident = Resident(step, max_threads=2).bind(num_seqs=0).do()
    graph = devices.current.capture(resident.launch)
    for order in ([3, 0], [2, 1, 0, 3], [], [1]):
        rows = [row for seq in order for row in range(step.tokens)[step.rows(seq)]]
        step.q[: len(rows)], step.k[: len(rows)] = clean.q[rows], clean.k[rows]
        if len(order) == len(SEQS):
            step.erase_own_keys()
        batch = step.batch_arguments()
        lengths = {name: torch.tensor(batch[name])[order] for name in ("query_lens", "kv_lens")}
        resident.bind(**lengths, block_table=step.table[order]).do(graph.replay).binding.check()
        assert step.out[: len(rows)].equal(clean.out[rows])
        assert (step.out[len(rows) :] == -1).all()
        assert raw(step.kv_cache) == raw(clean.kv_cache)


@only_on("emulated")
@each_choice
def test_append_and_run_only_launch_and_always_the_same(choice):
    resident, controls, calls = Resident(step_of(choice)), devices.current.controls, []
    for num_seqs in (0, 4):
        with resident.bind(num_seqs=num_seqs).mirror.on_device():
            controls.take_calls()
            resident.launch()
            calls.append(controls.take_calls())
    assert calls[0] == calls[1]
    assert {call.split()[0] for call in calls[0]} == {"launch"}


@each_choice
def test_a_sequence_with_a_bad_page_is_flagged_and_gets_empty_lists(choice):
    step, clean = step_of(choice), step_of(choice).run()
    resident = Resident(step).bind(**table_with(step, 1, 0, step.blocks)).do()
    with pytest.raises(ValueError, match=r"block_table\[1\]\[0\] is"):
        resident.binding.check()
    clean.out[clean.rows(1)] = -1
    assert step.out.equal(clean.out)


@pytest.mark.parametrize("rows", [0, 13])
def test_too_few_rows_make_the_whole_step_padding(rows):
    step = step_of(BLOCKS)
    step.q, step.out = step.q[:rows], step.out[:rows]
    resident = Resident(step).bind()
    resident.do(lambda: resident.binding.run(**resident.to_run))
    with pytest.raises(ValueError, match=f"is 14, but an array of tokens has only {rows} rows"):
        resident.binding.check()
    assert (step.out == -1).all()


def test_overwritten_scratch_is_flagged_and_all_is_padding():
    step = step_of(BLOCKS)
    resident = Resident(step).bind()
    step.scratch.fill_(0x7F)
    with pytest.raises(ValueError, match="scratch no longer holds this binding"):
        resident.do().binding.check()
    assert (step.out == -1).all()


def test_rows_must_start_on_16_bytes():
    with pytest.raises(ValueError, match=r"layout of q, .* multiples of 16"):
        shifted(step_of({}, dim=64), "q").run()
