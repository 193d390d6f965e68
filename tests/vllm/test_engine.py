"""The real engine, with its scheduler, cache manager and model runner, against transformers."""

import contextlib

import torch
import transformers
from vllm import LLM, SamplingParams, TokensPrompt
from vllm.distributed import cleanup_dist_env_and_memory

from models import eager_logits, random_prompts, tiny_model
from octavo._integrations.vllm_backend import OctavoBackend

TOLERANCE = {"rtol": 0, "atol": 1e-4}


@contextlib.contextmanager
def engine(model, **options):
    llm = LLM(
        str(model),
        dtype="float32",
        enforce_eager=True,
        worker_cls="uncompiled.Worker",
        compilation_config={"custom_ops": ["none"]},
        kv_cache_memory_bytes=2**26,
        block_size=16,
        max_num_seqs=4,
        **{"max_model_len": 128, "max_num_batched_tokens": 32} | options,
    )
    layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
    assert {issubclass(layer.attn_backend, OctavoBackend) for layer in layers} == {True}
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()


def generate(llm, reference, prompts, tokens, **more):
    """Each new token must be the reference's first choice, and have its probability."""
    greedy = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=0)
    results = llm.generate([TokensPrompt(prompt_token_ids=ids, **more) for ids in prompts], greedy)
    for prompt, result in zip(prompts, results, strict=True):
        new, scores = list(result.outputs[0].token_ids), result.outputs[0].logprobs
        best = eager_logits(reference, prompt, new).log_softmax(-1).max(-1)
        assert len(new) == tokens
        assert new == best.indices.tolist()
        found = [score[token].logprob for token, score in zip(new, scores, strict=True)]
        torch.testing.assert_close(torch.tensor(found), best.values, **TOLERANCE)
    return results


def test_pretrained_model_with_chunked_prefill_and_prefix_cache():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager"
    )
    story = "A sheet that is folded three times gives eight leaves, or sixteen pages. " * 3
    texts = ["The capital of France is", story + "Printers call it", story + "How many leaves?"]
    *first, last = tokenizer(texts).input_ids
    with engine(name) as llm:
        assert "Paris" in generate(llm, reference, first, 8)[0].outputs[0].text
        assert generate(llm, reference, [last], 4)[0].num_cached_tokens >= 32


def test_windows_whose_pages_are_freed_beside_full_layers_with_softcap(tmp_path):
    reference = tiny_model("gemma2")
    reference.save_pretrained(tmp_path)
    with engine(tmp_path, skip_tokenizer_init=True) as llm:
        generate(llm, reference, random_prompts(90, 5, 37), 12)


def test_preemption(tmp_path):
    reference = tiny_model("qwen3")
    reference.save_pretrained(tmp_path)
    options = {"num_gpu_blocks_override": 6, "max_model_len": 64, "disable_log_stats": False}
    with engine(tmp_path, skip_tokenizer_init=True, **options) as llm:
        generate(llm, reference, random_prompts(30, 28), 8)
        counters = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    assert counters["vllm:num_preemptions"] > 0


def test_encoder():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = ["Eight leaves.", "A sheet that is folded three times gives an octavo.", "Pages"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    reference = transformers.AutoModel.from_pretrained(name, attn_implementation="eager")
    with engine(name, runner="pooling", max_num_batched_tokens=128) as llm:
        results = llm.embed(texts)
    for text, result in zip(texts, results, strict=True):
        with torch.no_grad():
            mean = reference(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0)
        found = torch.tensor(result.outputs.embedding)
        torch.testing.assert_close(found, mean / mean.norm(), **TOLERANCE)


def test_cross_attention():
    name = "openai/whisper-tiny"
    tone = (0.3 * torch.sin(0.2 * torch.arange(32000))).numpy()
    processor = transformers.AutoProcessor.from_pretrained(name)
    features = processor(tone, sampling_rate=16000, return_tensors="pt").input_features
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(
        name, attn_implementation="eager"
    )
    with engine(name, max_model_len=64, max_num_batched_tokens=1536) as llm:
        generate(
            llm,
            lambda ids: model(features, decoder_input_ids=ids),
            [processor.tokenizer.prefix_tokens],
            5,
            multi_modal_data={"audio": (tone, 16000)},
        )
