"""``vllm serve`` on loopback, driven by the openai client, against transformers."""

import contextlib
import json
import re
import sys
import urllib.request
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM
from vllm.platforms import current_platform

from models import eager_logits, random_prompts, tiny_model
from servers import STORY, concurrent_streams, expected_answers, serve

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMON = [
    *("--dtype", "float32", "--enforce-eager", "--worker-cls", "uncompiled.Worker"),
    *("--compilation-config", '{"custom_ops": ["none"]}'),
    *("--kernel-config", '{"enable_jit_warmup": false}'),
    *("--kv-cache-memory-bytes", 2**26, "--max-num-seqs", 4),
    *("--max-model-len", 256, "--max-num-batched-tokens", 64),
]


@contextlib.contextmanager
def vllm_serve(model, folder, *options, **environment):
    log = folder / "server.log"
    command = [Path(sys.executable).with_name("vllm"), "serve", model, *COMMON, *options]
    environment |= {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "PYTHONPATH": ":".join([str(Path(__file__).parent), *sys.path]),
    }
    with serve(command, log, **environment) as client:
        assert "Using Octavo" in log.read_text()
        yield client


@contextlib.contextmanager
def tiny_server(reference, folder, *options, **environment):
    reference.save_pretrained(folder)
    with vllm_serve(folder, folder, "--skip-tokenizer-init", *options, **environment) as client:
        yield client


def counter(client, name):
    with urllib.request.urlopen(str(client.base_url.join("/metrics"))) as page:
        return float(re.search(rf"^vllm:{name}_total\S* (\S+)", page.read().decode(), re.M)[1])


def check_completions(client, reference, prompts, tokens=6):
    """Each new token must be the reference's first choice, and have its probability."""
    completion = client.completions.create(
        model=client.models.list().data[0].id,
        prompt=prompts,
        max_tokens=tokens,
        temperature=0,
        logprobs=0,
        extra_body={"return_token_ids": True, "return_tokens_as_token_ids": True},
    )
    for prompt, choice in zip(prompts, completion.choices, strict=True):
        best = eager_logits(reference, prompt, choice.token_ids).log_softmax(-1).max(-1)
        assert len(choice.token_ids) == tokens
        assert choice.token_ids == best.indices.tolist()
        found = torch.tensor(choice.logprobs.token_logprobs)
        torch.testing.assert_close(found, best.values, rtol=0, atol=1e-4)


def test_concurrent_streams_and_cache_hits(tmp_path):
    questions = ["What is the capital of France?", STORY * 4 + "How many leaves?", "Count to ten."]
    later = [STORY * 4 + "How many pages?"]
    expected = expected_answers(SMOL, questions + later, 8)
    with vllm_serve(SMOL, tmp_path, "--block-size", 16) as client:
        assert concurrent_streams(client, SMOL, questions, 8) == expected[:3]
        before = counter(client, "prefix_cache_hits")
        assert concurrent_streams(client, SMOL, later, 8) == expected[3:]
        assert counter(client, "prefix_cache_hits") - before >= 64


def test_speculation(tmp_path):
    """The drafts come from the model without two of its layers, so that only some are right."""
    drafter = AutoModelForCausalLM.from_pretrained(SMOL)
    del drafter.model.layers[14:16]
    drafter.config.num_hidden_layers -= 2
    drafter.save_pretrained(tmp_path)
    drafts = {"method": "draft_model", "model": str(tmp_path), "num_speculative_tokens": 3}
    questions = [f"Repeat this sentence: {STORY}", "Why is the sky blue?"]
    expected = expected_answers(SMOL, questions, 16)
    with vllm_serve(SMOL, tmp_path, "--speculative-config", json.dumps(drafts)) as client:
        assert concurrent_streams(client, SMOL, questions, 16) == expected
        accepted = counter(client, "spec_decode_num_accepted_tokens")
        assert 0 < accepted < counter(client, "spec_decode_num_draft_tokens")


def test_hybrid(tmp_path):
    current_platform.import_kernels()
    if not hasattr(torch.ops._C, "causal_conv1d_update_cpu_vec"):
        pytest.skip("its convolution needs vLLM's compiled kernels")
    reference = tiny_model("lfm2", head_dim=16, conv_dim=64, block_dim=64)
    with tiny_server(reference, tmp_path) as client:
        check_completions(client, reference, random_prompts(90, 5, 37))


def test_two_ranks(tmp_path):
    reference = tiny_model("qwen3")
    with tiny_server(reference, tmp_path, "--tensor-parallel-size", 2) as client:
        check_completions(client, reference, random_prompts(90, 5, 37))


def test_mla_at_four_heads_a_rank(tmp_path):
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64, "v_head_dim": 16}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8}
    reference = tiny_model(
        "deepseek_v3", **sizes, **heads, first_k_dense_replace=2, initializer_range=0.1
    )
    with tiny_server(reference, tmp_path, "--tensor-parallel-size", 2) as client:
        check_completions(client, reference, random_prompts(90, 5, 37))


def test_batch_invariant_mode(tmp_path):
    reference = tiny_model("qwen3")
    with tiny_server(reference, tmp_path, VLLM_BATCH_INVARIANT="1") as client:
        check_completions(client, reference, random_prompts(9, 5), tokens=3)
