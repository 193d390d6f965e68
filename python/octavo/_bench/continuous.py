"""transformers' ``generate_batch`` with ``attn_implementation="octavo/flash"``, and with sdpa."""

import copy
import time
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from packaging.version import Version
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedModel

import octavo
from octavo._bench.implementations import Row
from octavo._bench.measure import keep_freed_memory
from octavo._integrations._local_kernels import PAGED_NAME

_REQUESTS, _LONGEST, _NEW_TOKENS = 8, 4096, 64
# A model's layers are alike, so a few give its ratio in a fraction of its time.
_LAYERS = 3
# sdpa scores every query of a step against every key of the step, so it does best when a step
# holds a part of one prompt and nothing else.
_SCHEDULES: dict[str, dict[str, Any]] = {
    "default": {},
    "prompts first, 512 tokens a step": {
        "scheduler_type": "prefill_first",
        "max_batch_tokens": 512,
    },
}


def continuous_batching(model: PreTrainedModel, text: list[int], context: int) -> Iterator[Row]:
    """Requests that each end at the context, or at 4,096 tokens, from prompts to last tokens."""
    keep_freed_memory()
    octavo.register_transformers()
    if obstacle := _obstacle(model):
        yield {"not measured": obstacle}
        return
    short, context = _first_layers(model), min(context, _LONGEST)
    length = context - _NEW_TOKENS
    apart = (len(text) - length) // _REQUESTS
    prompts = [text[i * apart : i * apart + length] for i in range(_REQUESTS)]
    _generate(short, PAGED_NAME, [text[:8]], {})  # This loads the kernel and the weights.
    for schedule, options in _SCHEDULES.items():
        (own, ours), (sdpa, theirs) = (
            _generate(short, name, prompts, options) for name in (PAGED_NAME, "sdpa")
        )
        yield {
            "schedule": schedule,
            "context": context,
            "sdpa, tokens/s": _REQUESTS * _NEW_TOKENS / sdpa,
            "octavo, tokens/s": _REQUESTS * _NEW_TOKENS / own,
            "octavo's lead": sdpa / own,
            "same tokens": float((ours == theirs).float().mean()),
        }


def _obstacle(model: PreTrainedModel) -> str | None:
    if Version(transformers.__version__) < Version("5.27"):
        return "this needs transformers 5.27"
    if model.config.get_text_config() is not model.config:
        return "this needs a model of text alone"
    if not model._supports_flash_attn or model._compatible_flash_implementations:
        return f'transformers does not let this model take "{PAGED_NAME}"'
    kinds = set(getattr(model.config, "layer_types", None) or ())
    if others := kinds - {"full_attention", "sliding_attention"}:
        return f"transformers' paged cache has no {min(others)}"
    return None


def _first_layers(model: PreTrainedModel) -> Any:
    config = copy.deepcopy(model.config)
    config.num_hidden_layers = min(config.num_hidden_layers, _LAYERS)
    if kinds := getattr(config, "layer_types", None):
        config.layer_types = kinds[:_LAYERS]
    short = AutoModelForCausalLM.from_config(config, dtype=model.dtype).eval()
    short.load_state_dict(model.state_dict(), strict=False)
    return short


def _generate(
    model: Any, name: str, prompts: list[list[int]], options: dict[str, Any]
) -> tuple[float, torch.Tensor]:
    """The seconds from the first request's start to the last one's end, and the new tokens."""
    model.set_attn_implementation(name)
    greedy = GenerationConfig(max_new_tokens=_NEW_TOKENS, do_sample=False, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(max_requests_per_batch=_REQUESTS, **options)
    # Room for all requests at once, beside the margin that the scheduler keeps free.
    batching.num_blocks = (
        2 * _REQUESTS * ((len(prompts[0]) + _NEW_TOKENS) // batching.page_size + 1)
    )
    with model.continuous_batching_context_manager(
        greedy, continuous_batching_config=batching
    ) as manager:
        start = time.perf_counter()
        names = manager.add_requests(prompts, max_new_tokens=_NEW_TOKENS)
        results = [manager.get_result() for _ in names]
        seconds = time.perf_counter() - start
    for result in results:
        if result is None or result.error:
            raise ValueError(f"generate_batch failed with {name}: {result and result.error}")
    tokens = {result.request_id: result.generated_tokens for result in results}
    return seconds, torch.tensor([tokens[request] for request in names])
