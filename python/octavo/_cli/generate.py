"""`octavo generate`."""

import logging
import re
import sys
import time
from contextlib import closing, suppress
from dataclasses import replace
from typing import Annotated

import typer

import octavo
from octavo._cli.caveats import Caveats
from octavo._cli.devices import Device, Threads, find_device, use_threads
from octavo._cli.options import DType, Files, Format, KvDType, Model
from octavo._cli.prompt_files import gather_prompts
from octavo._cli.prompts import Prompt
from octavo._cli.terminal import JsonFlag, print_json, quote
from octavo._core import MAX_BLOCKS, MAX_KV_LEN, MAX_STATE_SLOTS, MAX_TOKENS


def _sizes(text: str) -> list[int]:
    with suppress(ValueError):
        sizes = [int(size) for size in text.split(",")]
        if min(sizes) >= 0 and 0 < max(sizes) <= MAX_TOKENS:
            return sizes
    raise ValueError(
        f"--buckets is {text!r}, but must be sizes such as 1,8,64,512, up to {MAX_TOKENS}"
    )


def _with_seeds(prompts: list[Prompt], text: str) -> list[Prompt]:
    """An entry's own seed stands, as it does beside --seed."""
    if not re.fullmatch(r"\s*[0-9]{1,40}\s*(,\s*[0-9]{1,40}\s*)*", text):
        raise ValueError(f"--seeds is {quote(text)}, but must be whole numbers such as 1,2,3")
    seeds = [int(seed) for seed in text.split(",")]
    if len(seeds) != len(prompts):
        raise ValueError(
            f"--seeds has {len(seeds)}, but must have one for each of the {len(prompts)} prompts"
        )
    return [
        replace(prompt, seed=seed) if prompt.seed is None else prompt
        for prompt, seed in zip(prompts, seeds, strict=True)
    ]


def generate(
    prompts: Annotated[
        list[str] | None, typer.Argument(help="Prompts to run together. [default: a few built in]")
    ] = None,
    model: Model = None,
    files: Files = None,
    file_format: Format = None,
    max_new_tokens: Annotated[
        int,
        typer.Option(
            "--max-new-tokens",
            "-n",
            min=0,
            max=MAX_KV_LEN,
            help="The most new tokens for each prompt that sets no limit of its own.",
        ),
    ] = 128,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0.0,
    top_p: Annotated[
        float, typer.Option(min=0, max=1, help="Sample from the likeliest tokens of this mass.")
    ] = 1.0,
    seed: Annotated[int | None, typer.Option(min=0, help="Makes sampling repeatable.")] = None,
    seeds: Annotated[
        str | None,
        typer.Option(metavar="N,N,...", help="A seed for each prompt, in place of --seed."),
    ] = None,
    logprobs: Annotated[
        bool, typer.Option("--logprobs", help="Add each new token's log-prob to --json.")
    ] = False,
    chat: Annotated[
        bool, typer.Option(help="Use the model's chat template, if it has one.")
    ] = True,
    device: Device = "cpu",
    dtype: DType = None,
    kv_dtype: KvDType = None,
    speculate: Annotated[
        int,
        typer.Option(min=0, max=MAX_TOKENS - 1, help="Tokens to draft, and verify in one step."),
    ] = 0,
    draft_model: Annotated[
        str | None,
        typer.Option(
            help="A model that drafts for --speculate. [default: look drafts up in the text]"
        ),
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
    # Check all that can be checked without the model, whose download may take long.
    octavo.cpu_isa()  # Raises if OCTAVO_ISA is invalid.
    caveats = Caveats()
    all_prompts = gather_prompts(prompts or [], files or [], file_format, caveats)
    if seeds is not None:
        if seed is not None:
            raise ValueError("--seed and --seeds are both given, but only one may be")
        all_prompts = _with_seeds(all_prompts, seeds)
    if logprobs and not as_json:
        raise ValueError("--logprobs is given, but needs --json too")
    sizes = None if buckets is None else _sizes(buckets)
    if kv_block_size and not kv_blocks:
        raise ValueError(f"--kv-block-size is {kv_block_size}, but needs --kv-blocks too")
    if draft_model and not speculate:
        raise ValueError("--draft-model is given, but needs --speculate too")
    use_threads(threads)
    place = find_device(device)
    if verbose:
        logging.basicConfig(format="%(message)s")
        logging.getLogger("octavo").setLevel(logging.INFO)

    from octavo._cli.batch import Batch, Defaults
    from octavo._cli.loading import load, make_runner
    from octavo._cli.streaming import Display
    from octavo._cli.summary import print_summary, summarize
    from octavo.runner._rope import context_length
    from octavo.runner._settings import BLOCK_SIZE

    layout = octavo.CacheLayout(kv_blocks, kv_block_size or BLOCK_SIZE) if kv_blocks else None
    network, tokenizer = load(model, dtype, place)
    batch = Batch(all_prompts, network, tokenizer, chat, caveats)
    if compile:
        print("compiling the model for each bucket", file=sys.stderr)
    drafter = load(draft_model, dtype, place)[0] if draft_model else None
    runner = make_runner(
        network,
        prefix_cache=prefix_cache,
        buckets=sizes,
        compile=compile,
        layout=layout,
        state_slots=state_slots,
        kv_dtype=kv_dtype,
        speculate=speculate,
        draft_model=drafter,
        graphs=graphs,
    )

    defaults = Defaults(max_new_tokens, temperature, top_p, seed)
    context = min(context_length(each.config) for each in (network, drafter) if each is not None)
    start = time.perf_counter()
    with closing(Display(batch.responses)) as display:
        for index in batch.run(runner, defaults, context, logprobs):
            if not as_json:
                display.refresh(index)
    summary = (
        summarize(batch.responses, time.perf_counter() - start, place, logprobs) | runner.stats
    )
    if as_json:
        print_json({"model": network.name_or_path} | summary)
    else:
        print_summary(summary, place, speculate > 0)
