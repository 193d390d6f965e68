"""The runner, the torch ops, and NCCL on a real GPU. All are skipped without one."""

import copy
import inspect
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import octavo
import test_ops
from models import eager_logits, eager_logprobs, needs_gpu, random_prompts, rollout, tiny_model
from octavo import ops
from octavo._graphs import Recorder, SynchronizesError
from octavo.distributed import context_parallel, gather_heads, key_shard
from octavo.runner import Runner
from octavo.runner._families import MODEL_TYPES

pytestmark = needs_gpu

GPU = "cuda"
PROMPTS = random_prompts(1, 45, 16, 5)


def check_runner(model, logits, **options):
    """Run the model in float16 on the GPU, against its own eager code in float32 on the CPU."""
    runner = Runner(copy.deepcopy(model.half()).to(GPU), **options)
    outputs, errors = runner.generate(PROMPTS, 8), []
    model.float()
    for request, (prompt, new) in enumerate(zip(PROMPTS, outputs, strict=True)):
        expected = eager_logits(model, prompt, new)
        errors.append((logits(request, prompt, new) - expected).norm(dim=1) / expected.norm(dim=1))
    # Rounding may send a token to another expert. A stale or missing key would spoil most rows.
    assert torch.cat(errors).quantile(0.8) < 2e-2
    return runner.stats


@pytest.mark.parametrize(
    "model_type",
    [name for name in MODEL_TYPES if not name.endswith("_text")],
)
def test_every_step_of_a_model_is_a_replay(model_type, logits):
    model = tiny_model(model_type)
    model.config.get_text_config()._experts_implementation = "batched_mm"
    stats = check_runner(model, logits, speculate=2, max_tokens=24)
    assert stats["replayed_steps"] == (0 if model_type == "deepseek_v4" else stats["steps"])


def test_routing_that_waits_for_the_gpu_runs_eagerly(logits, caplog):
    model = tiny_model("qwen3_moe")
    model.set_experts_implementation("eager")
    assert check_runner(model, logits)["replayed_steps"] == 0
    assert "runs without CUDA graphs" in caplog.text


def test_a_wait_is_refused_with_its_line_and_spoils_no_later_capture():
    recorder, x = Recorder(torch.device(GPU, 0)), torch.ones(4, device=GPU)

    def waits():
        return x.sum().item()

    line = inspect.getsourcelines(waits)[1] + 1
    with pytest.raises(SynchronizesError, match=rf"at test_gpu\.py:{line}$"):
        recorder.capture(waits)
    graph, total = recorder.capture(x.sum)
    x.fill_(2)
    graph.replay()
    assert total.item() == 8


def test_a_compiled_model_is_captured(logits):
    stats = check_runner(tiny_model("llama"), logits, buckets=[12], compile=True)
    assert stats["replayed_steps"] == stats["steps"]


@pytest.mark.parametrize(
    ("model_type", "kv_dtype"), [("llama", None), ("llama", "fp8"), ("qwen3_moe", None)]
)
def test_graphs_change_no_token(model_type, kv_dtype):
    model = tiny_model(model_type, head_dim=32).to(GPU, torch.bfloat16)
    # With a bucket of one, both runners multiply matrices of the same shapes.
    outputs = [
        Runner(model, buckets=[1], kv_dtype=kv_dtype, graphs=graphs).generate(
            PROMPTS[2:], 8, temperature=0.8, top_p=0.9, seed=1
        )
        for graphs in (True, False)
    ]
    assert outputs[0] == outputs[1]


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "qwen3_5_text"])
def test_forked_samples_have_the_logprobs_of_score_and_of_eager_code(model_type):
    model = tiny_model(model_type).half()
    runner, prompts = Runner(copy.deepcopy(model).to(GPU), max_seqs=4), [PROMPTS[1]] * 3
    samples, logprobs = rollout(runner, prompts, 8, temperature=1, top_p=0.9, seed=0)
    assert runner.stats["cached_tokens"] == 2 * len(PROMPTS[1])
    scores = runner.score([PROMPTS[1] + sample for sample in samples])
    for sample, drawn, scored in zip(samples, logprobs, scores, strict=True):
        expected = eager_logprobs(model.float(), PROMPTS[1] + sample)[-8:]
        assert drawn == pytest.approx(expected, abs=0.1)
        assert scored[-8:] == pytest.approx(expected, abs=0.1)


def test_a_model_accepts_its_own_drafts():
    model = tiny_model("llama").to(GPU, torch.float16)
    runner = Runner(model, speculate=3, draft_model=model)
    runner.generate(PROMPTS, 12)
    assert runner.stats["acceptance_rate"] > 0.8


@pytest.mark.parametrize(
    ("model_type", "dtype", "kv_dtype"),
    [
        ("llama", torch.float32, None),
        ("llama", torch.bfloat16, "nvfp4"),
    ],
)
def test_what_cuda_lacks_is_refused_at_once(model_type, dtype, kv_dtype):
    model = tiny_model(model_type, **{"head_dim": 32} if kv_dtype else {}).to(GPU, dtype)
    with pytest.raises((TypeError, ValueError), match="CUDA does not support"):
        Runner(model, kv_dtype=kv_dtype)


def on_gpu(arguments):
    """Move the tensors to the GPU. Data becomes float16; states and gates stay float32."""
    data = ("q", "k", "v", "x", "B", "C", "weight", "bias", "k_cache", "v_cache", "kv_cache")
    data += ("state",) if "weight" in arguments else ()
    return {
        name: x.to(GPU, torch.float16 if name in data else x.dtype) if torch.is_tensor(x) else x
        for name, x in arguments.items()
    }


@pytest.mark.parametrize(
    "name",
    [
        "attention",
        "mla_attention",
        "indexer_topk",
        "gated_delta_rule",
        "mamba2_scan",
        "causal_conv1d",
    ],
)
def test_a_captured_op_equals_its_one_call_form(name):
    arguments, _, sizes = getattr(test_ops, name)()
    arguments = on_gpu(arguments)
    expected = test_ops.copied(arguments)
    expected["out"] = getattr(octavo, name)(**expected, **sizes)
    arguments["out"] = torch.ones_like(expected["out"])
    scratch = torch.empty(1 << 28, dtype=torch.uint8, device=GPU)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        getattr(ops, name)(**arguments, scratch=scratch)
    graph.replay()
    test_ops.assert_same_tensors(arguments, expected)


def test_batch_slots_is_captured_and_skips_what_it_cannot_refuse():
    batch = on_gpu(test_ops.pages()) | {"block_size": 4, "tokens": 8}
    ops.batch_slots(**batch)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        slots = ops.batch_slots(**batch)
    graph.replay()
    assert slots.tolist() == [10, 11, 0, 1, 2, 6, -1, -1]
    batch["kv_lens"][0] = 99
    graph.replay()
    assert slots.tolist() == [-1, -1, -1, -1, -1, 6, -1, -1]


def test_a_group_of_one_over_nccl(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    store, patience = f"file://{tmp_path}/store", timedelta(seconds=30)
    dist.init_process_group("nccl", store, patience, world_size=1, rank=0)
    try:
        arguments = on_gpu(test_ops.attention()[0])
        q, k_cache, v_cache, *batch = arguments.values()
        spec = octavo.AttentionSpec(4, 2, 16, 4, q.dtype, v_head_dim=8, shard=key_shard())
        plan = octavo.Plan(spec, num_blocks=3, max_tokens=8, max_seqs=2, max_kv_len=8, device=GPU)
        scratch = torch.empty(plan.scratch_bytes, dtype=torch.uint8, device=GPU)
        out = context_parallel(plan.bind(scratch, octavo.Batch(*batch)), q, k_cache, v_cache)
        torch.testing.assert_close(gather_heads(out, 4, 2), octavo.attention(**arguments))
    finally:
        dist.destroy_process_group()
