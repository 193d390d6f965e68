"""`octavo generate`."""

import logging
import sys
import time
from contextlib import closing, suppress
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

import octavo
from octavo._cli.prompts import Prompt, read_prompts
from octavo._cli.terminal import (
    Device,
    JsonFlag,
    Threads,
    describe_device,
    find_device,
    print_json,
    use_threads,
)
from octavo._limits import MAX_BLOCKS, MAX_KV_LEN, MAX_STATE_SLOTS, MAX_TOKENS

_BUILT_IN_PROMPTS: list[Prompt] = [
    "Why is the sky blue? Answer in two sentences.",
    "Write a Python function that reverses a string.",
    "What is the capital of France?",
]


class DType(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


class KvDType(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"
    fp8 = "fp8"
    nvfp4 = "nvfp4"


def _sizes(text: str) -> list[int]:
    with suppress(ValueError):
        sizes = [int(size) for size in text.split(",")]
        if min(sizes) >= 0 and 0 < max(sizes) <= MAX_TOKENS:
            return sizes
    raise ValueError(
        f"--buckets is {text!r}, but must be sizes such as 1,8,64,512, up to {MAX_TOKENS}"
    )


def generate(
    prompts: Annotated[
        list[str] | None, typer.Argument(help="Prompts to run together. [default: a few built in]")
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            "--model",
            "-m",
            help="A Hugging Face name or a folder. [default: SmolLM2-135M-Instruct]",
        ),
    ] = None,
    file: Annotated[
        Path | None,
        typer.Option("--file", "-f", help="A text or .jsonl file, one prompt per line."),
    ] = None,
    max_new_tokens: Annotated[
        int, typer.Option("--max-new-tokens", "-n", min=0, max=MAX_KV_LEN)
    ] = 128,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0.0,
    top_p: Annotated[
        float, typer.Option(help="Sample from the likeliest tokens of this mass.")
    ] = 1.0,
    seed: Annotated[int | None, typer.Option(min=0, help="Makes sampling repeatable.")] = None,
    chat: Annotated[
        bool, typer.Option(help="Use the model's chat template, if it has one.")
    ] = True,
    device: Device = "cpu",
    dtype: Annotated[
        DType | None, typer.Option(help="Of the weights. [default: float32; bfloat16 on a GPU]")
    ] = None,
    kv_dtype: Annotated[
        KvDType | None, typer.Option(help="Of the cache. [default: that of the weights]")
    ] = None,
    speculate: Annotated[
        int,
        typer.Option(min=0, max=MAX_TOKENS - 1, help="Tokens to draft, and verify in one step."),
    ] = 0,
    draft_model: Annotated[
        str | None, typer.Option(help="A model to draft them. [default: look them up in the text]")
    ] = None,
    prefix_cache: Annotated[
        bool, typer.Option(help="Reuse the blocks of prompts that start alike.")
    ] = True,
    buckets: Annotated[
        str | None,
        typer.Option(metavar="N,N,...", help="Token counts to pad each step to, such as 1,8,512."),
    ] = None,
    compile: Annotated[
        bool, typer.Option("--compile", help="Compile the model first, for each bucket.")
    ] = False,
    graphs: Annotated[
        bool, typer.Option(help="On a GPU, replay a CUDA graph for each bucket.")
    ] = True,
    kv_blocks: Annotated[
        int | None,
        typer.Option(
            min=1, max=MAX_BLOCKS, help="Blocks in the cache. [default: what the prompts need]"
        ),
    ] = None,
    kv_block_size: Annotated[
        int | None,
        typer.Option(min=1, max=MAX_KV_LEN, help="Tokens in each of --kv-blocks. [default: 16]"),
    ] = None,
    state_slots: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=MAX_STATE_SLOTS,
            help="A hybrid's recurrent states. [default: what the prompts need]",
        ),
    ] = None,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Print the cache's layout.")
    ] = False,
    threads: Threads = None,
    as_json: JsonFlag = False,
) -> None:
    """Generate text with a transformers model, on Octavo's kernels."""
    isa = octavo.cpu_isa()
    texts = [*(prompts or ()), *(read_prompts(file) if file else ())] or _BUILT_IN_PROMPTS
    sizes = None if buckets is None else _sizes(buckets)
    if kv_block_size and not kv_blocks:
        raise ValueError(f"--kv-block-size is {kv_block_size}, but needs --kv-blocks too")
    use_threads(threads)
    place = find_device(device)
    dtype = dtype or (DType.float32 if place.type == "cpu" else DType.bfloat16)
    if verbose:
        logging.basicConfig(format="%(message)s")
        logging.getLogger("octavo").setLevel(logging.INFO)

    from octavo._cli.loading import encode, load
    from octavo._cli.streaming import Answer, Display
    from octavo.runner import Runner
    from octavo.runner._settings import BLOCK_SIZE

    layout = octavo.CacheLayout(kv_blocks, kv_block_size or BLOCK_SIZE) if kv_blocks else None
    network, tokenizer = load(model, dtype.value, place)
    answers = [Answer(p, encode(tokenizer, p, i, chat), tokenizer) for i, p in enumerate(texts)]
    if compile:
        print("compiling the model for each bucket", file=sys.stderr)
    drafter = load(draft_model, dtype.value, place)[0] if draft_model else None
    try:
        runner = Runner(
            network,
            prefix_cache=prefix_cache,
            buckets=sizes,
            compile=compile,
            layout=layout,
            state_slots=state_slots,
            kv_dtype=kv_dtype and kv_dtype.value,
            speculate=speculate,
            draft_model=drafter,
            graphs=graphs,
        )
    except TypeError as error:  # A dtype that the device lacks.
        raise ValueError(error) from error

    start = time.perf_counter()
    updates = runner.stream(
        [a.ids for a in answers], max_new_tokens, temperature=temperature, top_p=top_p, seed=seed
    )
    with closing(Display(answers)) as display:
        for update in updates:
            answers[update.index].add(update)
            if not as_json:
                display.refresh(update.index)
    seconds = time.perf_counter() - start

    prompt_tokens = sum(answer.prompt_length for answer in answers)
    new_tokens = sum(len(answer.ids) for answer in answers) - prompt_tokens
    if not as_json:
        if cached := runner.stats.get("cached_tokens"):
            print(f"prefix cache: {cached} of {prompt_tokens} prompt tokens", file=sys.stderr)
        if speculate and (stats := runner.stats):
            rate = f"{stats['accepted']} of {stats['drafted']} ({stats['acceptance_rate']:.0%})"
            print(f"drafts accepted: {rate}", file=sys.stderr)
        print(
            f"{new_tokens} new tokens after {prompt_tokens} of prompt, in {seconds:.1f} s: "
            f"{new_tokens / seconds:.1f} tokens/s ({describe_device(place)})",
            file=sys.stderr,
        )
        return
    print_json(
        {
            "model": network.name_or_path,
            "results": [
                {"prompt": a.prompt, "text": a.text, "tokens": a.ids[a.prompt_length :]}
                for a in answers
            ],
            "prompt_tokens": prompt_tokens,
            "new_tokens": new_tokens,
            "seconds": seconds,
            "tokens_per_second": new_tokens / seconds,
            "device": str(place),
            "isa": isa,
            "threads": octavo.num_threads(),
            **runner.stats,
        }
    )
