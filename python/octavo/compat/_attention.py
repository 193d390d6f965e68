"""FlashAttention's conventions, which vLLM shares, in the terms of ``octavo.attention``."""

import math
from collections.abc import Sequence, Sized
from typing import Any, NamedTuple

import torch
from torch import Tensor

import octavo
from octavo._check import Check
from octavo._core import MAX_KV_LEN
from octavo._tensors import whole_heads

# The core takes these options with an entry for each sequence.
_PER_SEQUENCE = ("causal", "ranges", "kv_starts")
# The core takes these as [heads], while upstream also takes [seqs, heads].
_PER_HEAD = ("alibi_slopes", "k_scale", "v_scale")


class Keys(NamedTuple):
    """A paged cache, and where each sequence lies in it."""

    k: Tensor
    v: Tensor
    lens: Tensor
    table: Tensor


def paged_keys(
    check: Check, k: Tensor, v: Tensor, lens: Tensor, table: Tensor | None, suffix: str = ""
) -> Keys:
    """Without a table, sequence i is page i. Errors append `suffix` to the names k and v."""
    pages = "seqs" if table is None else "blocks"
    check.shape(f"k{suffix}", k, pages, "slots", "kv_heads", "head_dim")
    check.shape(f"v{suffix}", v, pages, "slots", "kv_heads", "v_head_dim")
    if table is None:
        table = torch.arange(len(k), dtype=torch.int32, device=k.device)[:, None]
    table = check.shape("block_table", table, "rows", "max_blocks")[: len(lens)]
    if k.shape[1] == 0:  # The core needs a block size of at least 1.
        k, v = (x.new_empty((0, 1, *x.shape[2:])) for x in (k, v))
    return Keys(k, v, lens, table)


def packed_keys(
    check: Check,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    longest: int | None,
    used: Tensor | None = None,
) -> Keys:
    """Keys that lie back to back. Each is a page, so that a sequence's offset changes no bit.

    With `used`, a sequence has only that many keys from its offset on.
    """
    check.shape("k", k, "keys", "kv_heads", "head_dim")
    check.shape("v", v, "keys", "kv_heads", "v_head_dim")
    lens = check.gaps("cu_seqlens_k", offsets)
    if used is not None:
        lens = check.shape("seqused_k", used, "seqs")
    longest = None if longest is None else check.integer("max_seqlen_k", longest)
    if lens.is_cpu or longest is None:  # Reading a GPU's lengths would synchronize.
        found = int(lens.max()) if len(lens) else 0
        if longest is not None and found > longest:
            check.fail(f"max_seqlen_k is {longest}, but a sequence has {found} keys")
        longest = found
    steps = torch.arange(max(min(longest, len(k)), 0), dtype=torch.int32, device=offsets.device)
    return Keys(k[:, None], v[:, None], lens, offsets[:-1, None] + steps)


def variant(
    check: Check,
    softmax_scale: float | None,
    window_size: Sequence[int | None] | None,
    softcap: float | None,
    alibi_slopes: Tensor | None,
) -> dict[str, Any]:
    """The options of `attend`. None turns any off, as does a window side of -1 or a cap of 0."""
    check.constant(softmax_scale=softmax_scale, softcap=softcap)
    sides = (-1, -1) if window_size is None else window_size
    if not isinstance(sides, Sized) or len(sides) != 2:
        check.fail(f"window_size is {window_size}, but must be a pair (left, right)")
    window = tuple(
        int(side) if side is not None and 0 <= side < MAX_KV_LEN else None for side in sides
    )
    if alibi_slopes is not None:
        dims = ("seqs", "heads") if _has_rank(alibi_slopes, 2) else ("heads",)
        alibi_slopes = check.shape("alibi_slopes", alibi_slopes, *dims).float()
    return {
        "scale": softmax_scale,
        "window": window,
        "softcap": None if softcap is None or softcap <= 0 else softcap,
        "alibi_slopes": alibi_slopes,
    }


def attend(
    q: Tensor,
    query_lens: Tensor,
    keys: Keys,
    *,
    scale: float | None,
    out: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """``octavo.attention`` at any head size, and with slopes and scales for each sequence."""
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    v_dim = keys.v.shape[-1]
    q, k, v = map(whole_heads, (q, keys.k, keys.v))
    if v.shape[-1] != v_dim:
        wide, lse = attend(q, query_lens, keys._replace(k=k, v=v), scale=scale, **options)
        return wide[..., :v_dim].contiguous() if out is None else out.copy_(wide[..., :v_dim]), lse

    rows = {name: options.pop(name) for name in _PER_HEAD if _has_rank(options.get(name), 2)}
    options |= {"scale": scale, "return_lse": True}
    if all(len(x) == 1 or x.stride(0) == 0 for x in rows.values()):
        options |= {name: x[0] for name, x in rows.items() if len(x)}
        out, lse = octavo.attention(q, k, v, query_lens, keys.lens, keys.table, out=out, **options)
        return out, lse

    # Slopes or scales differ between sequences, so each gets a call. This synchronizes a GPU.
    own = q.new_zeros((*q.shape[:2], v_dim)) if out is None else torch.zeros_like(out)
    lse = q.new_full(q.shape[:2], -math.inf, dtype=torch.float32)
    lists = {name: x for name in _PER_SEQUENCE if isinstance(x := options.get(name), Tensor)}
    end = 0
    for i, length in enumerate(query_lens.tolist()):
        seq, tokens, end = slice(i, i + 1), slice(end, end + length), end + length
        options |= {name: x[i] for name, x in rows.items()}
        options |= {name: x[seq] for name, x in lists.items()}
        batch = ([length], keys.lens[seq], keys.table[seq])
        lse[tokens] = octavo.attention(q[tokens], k, v, *batch, out=own[tokens], **options)[1]
    return own if out is None else out.copy_(own), lse


def _has_rank(x: object, rank: int) -> bool:
    return isinstance(x, Tensor) and x.ndim == rank


def heads_first(lse: Tensor, empty: float = math.inf) -> Tensor:
    """``[..., heads, tokens]``, with `empty` for a row that sees no key."""
    return lse.masked_fill(lse.isneginf(), empty).mT.contiguous()


def empty_results(q: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Empty tensors like ``out``, and like ``lse`` after `heads_first`."""
    lse = q.new_empty((*q.shape[:-3], *q.shape[-2:-1], *q.shape[-3:-2]), dtype=torch.float32)
    return q.new_empty((*q.shape[:-1], *v.shape[-1:])), lse


def equal_lens(batch: Tensor) -> Tensor:
    """The lengths of a ``[seqs, tokens, ...]`` tensor's sequences."""
    return batch.new_full(batch.shape[:1], batch.shape[1], dtype=torch.int32)
