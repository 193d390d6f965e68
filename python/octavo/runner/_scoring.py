"""The log-probs of given sequences. They take the same steps through the cache as prompts do."""

from itertools import islice, pairwise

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
    for index, (previous, sequence) in zip(order, pairwise([[], *sorted(sequences)]), strict=True):
        shared[index] = max(common_length(previous, sequence) - 1, 0)
        if shared[index] < len(sequence) - 1:
            # With a prompt of one token, dynamic RoPE rotates each token as it does a new one.
            requests.append(Request(index, sequence[:-1], 1, len(sequence), scored=shared[index]))

    results: list[list[float]] = [[] for _ in sequences]
    if not requests:
        return results
    lengths = [len(sequence) - 1 for sequence in sequences]
    with resident.lend(lengths, [each.tokens for each in requests], watched=False) as (model, _):
        scheduler = Scheduler(requests, model.cache, stats, most_tokens=_MOST_STEP_TOKENS)
        while chunks := scheduler.next_step():
            following = [
                sequences[chunk.request.index][position + 1]
                for chunk in chunks
                for position in range(chunk.end - chunk.sampled, chunk.end)
            ]
            values = iter(log_probs(model.forward(chunks, stats), range(len(following)), following))
            for chunk in chunks:
                request = chunk.request
                results[request.index] += islice(values, chunk.sampled)
                request.scored = max(request.first_sampled, chunk.end)
                scheduler.commit(request, chunk.end)
                if chunk.end == len(request.tokens):
                    scheduler.finish(request)
    for before, index in pairwise(order):
        results[index][:0] = results[before][: shared[index]]
    return results
