"""One call that launches each kernel which no case of the benchmark times."""

import torch
from torch.nn.functional import conv1d, pad

import octavo
from octavo._bench.contenders import Call, WrongResultError, bind, check_close, seeded
from octavo._bench.pool import Pool

_SEQS, _HEADS, _DIM, _BLOCK_SIZE, _WIDTH = 8, 8, 128, 16, 4


def _checked_indexer(q: torch.Tensor, keys: torch.Tensor) -> Call:
    """For one token of `q`, the best keys for all heads together, and each head's best pages."""
    cache, topk = keys.view(-1, _BLOCK_SIZE, _DIM), 2
    arguments = q, None, cache, [1], [len(keys)], [range(len(cache))]

    def call() -> list[torch.Tensor]:
        sizes = (None, _BLOCK_SIZE)
        return [octavo.indexer_topk(*arguments, topk=topk, index_block_size=x)[0] for x in sizes]

    dots = q[0].double() @ keys.double().T
    each_kind = dots.relu().sum(0), dots.unflatten(1, (-1, _BLOCK_SIZE)).amax(2)
    for chosen, scores in zip(call(), each_kind, strict=True):
        best = scores.topk(topk).indices.sort().values
        if not chosen.long().equal(best):
            raise WrongResultError(f"indexer_topk chose {chosen.tolist()}, not {best.tolist()}")
    return call


def checked(pool: Pool) -> Call:
    """The call has run once, and all of its results were right."""
    device = pool.device
    k, v = torch.randn(2, _SEQS, _HEADS, _DIM, generator=seeded(1)).to(device, torch.bfloat16)
    caches = [k.new_zeros(_SEQS, _BLOCK_SIZE, _HEADS, _DIM) for _ in range(2)]
    k_cache, v_cache = caches
    pages = torch.arange(_SEQS, dtype=torch.int32, device=device)
    ones, lse = torch.ones_like(pages), torch.zeros(_SEQS, _HEADS, device=device)
    spec = octavo.AttentionSpec(_HEADS, _HEADS, _DIM, _BLOCK_SIZE, "bfloat16")
    limits = {"max_tokens": _SEQS, "max_seqs": _SEQS, "max_kv_len": _BLOCK_SIZE}
    plan = octavo.Plan(spec, num_blocks=_SEQS, device=device, **limits)
    x, weight = k.flatten(1), v.flatten(1)[:_WIDTH].T.contiguous()
    state = x.new_zeros(1, _WIDTH - 1, x.shape[1])
    index = _checked_indexer(v[:1], k.flatten(0, 1))

    def call() -> tuple[torch.Tensor, torch.Tensor]:
        index()
        # Row 0 of each page gets k and v by the binding, and row 1 gets v and k by their slots.
        bind(plan, octavo.Batch(ones, ones, pages[:, None]), device).append(k, v, k_cache, v_cache)
        octavo.append_kv(v, k, k_cache, v_cache, pages * _BLOCK_SIZE + 1)
        merged, _ = octavo.merge_states([k, v], [lse, lse])
        return merged, octavo.causal_conv1d(x, weight, state, [_SEQS], [0], has_state=False)

    merged, convolved = call()
    for name, cache, rows in (("k_cache", k_cache, [k, v]), ("v_cache", v_cache, [v, k])):
        check_close("append", name, cache[:, :2], torch.stack(rows, 1).double())
    check_close("merge_states", "two parts", merged, (k.double() + v.double()) / 2)
    past = pad(x.cpu().double().T, (_WIDTH - 1, 0))
    expected = conv1d(past, weight.cpu().double()[:, None], groups=len(weight)).T
    check_close("causal_conv1d", "one sequence", convolved.cpu(), expected)
    return call
