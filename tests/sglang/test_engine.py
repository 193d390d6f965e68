"""The real engine, with its scheduler, radix cache and model runner, against transformers."""

import contextlib
import sys
from pathlib import Path

import sglang
import torch
import transformers
from huggingface_hub import snapshot_download

from models import eager_logits, random_prompts, tiny_model
from servers import STORY, concurrent_streams, expected_answers, serve

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@contextlib.contextmanager
def engine(folder, **options):
    started = sglang.Engine(
        model_path=str(folder),
        attention_backend="octavo",
        device="cpu",
        dtype="float32",
        host="127.0.0.1",
        skip_tokenizer_init=True,
        disable_overlap_schedule=True,
        context_length=256,
        max_total_tokens=1024,
        chunked_prefill_size=32,
        enable_mixed_chunk=True,
        **options,
    )
    try:
        yield started
    finally:
        started.shutdown()


def generate(started, reference, prompts, tokens):
    """Each new token must be the reference's first choice, and have its probability."""
    greedy = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
    results = started.generate(input_ids=prompts, sampling_params=greedy, return_logprob=True)
    for prompt, result in zip(prompts, results, strict=True):
        found, new, _ = zip(*result["meta_info"]["output_token_logprobs"], strict=True)
        best = eager_logits(reference, prompt, list(new)).log_softmax(-1).max(-1)
        assert len(new) == tokens
        assert list(new) == best.indices.tolist()
        torch.testing.assert_close(torch.tensor(found), best.values, rtol=0, atol=1e-4)
    return [result["meta_info"] for result in results]


def test_pretrained_model_with_chunked_prefill_and_the_radix_cache():
    folder = snapshot_download(SMOL, allow_patterns=["*.json", "model.safetensors"])
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    story = "A sheet that is folded three times gives eight leaves, or sixteen pages. " * 3
    texts = ["The capital of France is", story + "Printers call it", story + "How many leaves?"]
    *first, last = transformers.AutoTokenizer.from_pretrained(folder)(texts).input_ids
    with engine(folder, page_size=1) as started:
        generate(started, reference, first, 8)
        assert generate(started, reference, [last], 4)[0]["cached_tokens"] >= 45


def test_server(tmp_path):
    questions = ["What is the capital of France?", STORY * 4 + "How many leaves?", "Count to ten."]
    command = [
        *(Path(sys.executable).with_name("sglang"), "serve", "--model-path", SMOL),
        *("--attention-backend", "octavo", "--device", "cpu", "--dtype", "float32"),
        *("--max-total-tokens", 1024, "--disable-overlap-schedule"),
    ]
    log = tmp_path / "server.log"
    with serve(command, log) as client:
        answers = concurrent_streams(client, SMOL, questions, 8)
    assert answers == expected_answers(SMOL, questions, 8)
    assert "Using Octavo" in log.read_text()


def test_windows_in_a_pool_of_their_own_with_softcap_and_pages_of_four(tmp_path):
    reference = tiny_model("gemma2", hidden_act="gelu_pytorch_tanh", final_logit_softcapping=None)
    reference.save_pretrained(tmp_path)
    with engine(tmp_path, page_size=4) as started:
        generate(started, reference, random_prompts(90, 5, 37), 12)
