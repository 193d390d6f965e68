"""The log-probs of given sequences. They take the same steps through the cache as prompts do."""

from itertools import islice

from octavo.runner._resident import Resident
from octavo.runner._sampling import log_probs
from octavo.runner._scheduler import Request, Scheduler
from octavo.runner._sizing import common_length

# Each token of a step has a row of logits, so this bounds their memory whatever `max_tokens` is.
_MOST_STEP_TOKENS = 512


def score(
    sequences: list[list[int]], resident: Resident, stats: dict[str, float]
) -> list[list[float]]:
    """A prefix that several sequences share is scored once, by the first in sorted order."""
    order = sorted(range(len(sequences)), key=sequences.__getitem__)
    shared, requests = {}, []
    previous: list[int] = []
    for index in order:
        sequence = sequences[index]
        shared[index] = max(common_length(previous, sequence) - 1, 0)
        if shared[index] < len(sequence) - 1:
            # With a prompt of one token, dynamic RoPE rotates each token as it does a new one.
            requests.append(Request(index, sequence[:-1], 1, len(sequence), scored=shared[index]))
        previous = sequence

    results: list[list[float]] = [[] for _ in sequences]
    if requests:
        _run(requests, sequences, results, resident, stats)
    before: list[float] = []
    for index in order:
        before = results[index] = before[: shared[index]] + results[index]
    return results


def _run(
    requests: list[Request],
    sequences: list[list[int]],
    results: list[list[float]],
    resident: Resident,
    stats: dict[str, float],
) -> None:
    lengths = [len(sequence) - 1 for sequence in sequences]
    with resident.lend(lengths, [request.tokens for request in requests], watched=False) as loan:
        scheduler = Scheduler(requests, loan.model.cache, stats, most_tokens=_MOST_STEP_TOKENS)
        while chunks := scheduler.next_step():
            following = [
                sequences[chunk.request.index][position + 1]
                for chunk in chunks
                for position in range(chunk.end - chunk.sampled, chunk.end)
            ]
            logits = loan.model.forward(chunks, stats)
            values = iter(log_probs(logits, range(len(logits)), following))
            for chunk in chunks:
                request = chunk.request
                results[request.index] += islice(values, chunk.sampled)
                request.scored = max(request.first_sampled, chunk.end)
                scheduler.commit(request, chunk.end)
                if chunk.end == len(request.tokens):
                    scheduler.finish(request)
