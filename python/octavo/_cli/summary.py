"""What `octavo generate` reports at its end."""

import sys
from typing import Any

import torch

import octavo
from octavo._cli.devices import describe_device
from octavo._cli.responses import Response


def summarize(
    responses: list[Response], seconds: float, device: torch.device, logprobs: bool
) -> dict[str, Any]:
    prompt_tokens = sum(len(response.prompt_ids) for response in responses)
    new_tokens = sum(len(response.tokens) for response in responses)
    return {
        "results": [response.result(logprobs) for response in responses],
        "prompt_tokens": prompt_tokens,
        "new_tokens": new_tokens,
        "seconds": seconds,
        "tokens_per_second": new_tokens / seconds,
        "device": str(device),
        "isa": octavo.cpu_isa(),
        "threads": octavo.num_threads(),
    }


def print_summary(summary: dict[str, Any], device: torch.device, speculates: bool) -> None:
    """`summary` is the result of `summarize`, merged with the runner's stats."""
    lines = []
    reasons = [result["finish_reason"] for result in summary["results"]]
    if cut := reasons.count("length"):
        lines.append(f"cut short by the token limit: {cut} of {len(reasons)} responses")
    if summary["cached_tokens"]:
        lines.append("prefix cache: {cached_tokens} of {prompt_tokens} prompt tokens")
    if speculates:
        lines.append("drafts accepted: {accepted} of {drafted} ({acceptance_rate:.0%})")
    lines.append(
        "{new_tokens} new tokens after {prompt_tokens} of prompt, in {seconds:.1f} s: "
        "{tokens_per_second:.1f} tokens/s"
    )
    print("\n".join(lines).format_map(summary), f"({describe_device(device)})", file=sys.stderr)
