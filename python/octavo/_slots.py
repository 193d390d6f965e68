"""A step's write slots, in torch calls that a CUDA graph can hold."""

import torch
from torch import Tensor

from octavo._check import Check
from octavo._core import MAX_BLOCKS, MAX_KV_LEN, MAX_TOKENS


def step_slots(
    query_lens: Tensor, kv_lens: Tensor, block_table: Tensor, block_size: int, tokens: int
) -> Tensor:
    """A token without a slot is refused on the CPU, and gets -1 on a GPU, as padding does."""
    check = Check("batch_slots")
    check.integer("tokens", tokens, MAX_TOKENS)
    if not 1 <= block_size <= MAX_KV_LEN:
        check.fail(f"block_size is {block_size}, but must be from 1 to {MAX_KV_LEN}")
    seqs, width = check.shape("block_table", block_table, "seqs", "max_blocks").shape
    lens = {"query_lens": query_lens, "kv_lens": kv_lens}
    for name, x in (lens | {"block_table": block_table}).items():
        if x.dtype not in (torch.int32, torch.int64):
            check.fail(f"{name} is {x.dtype}, but must be int32 or int64", TypeError)
    query_lens, kv_lens = (
        check.shape(name, x, "seqs").to(block_table.device, torch.int64) for name, x in lens.items()
    )

    longest = min(width * block_size, MAX_KV_LEN)
    fits = (query_lens > 0) & (query_lens <= kv_lens) & (kv_lens <= longest)
    if block_table.is_cpu:
        if (seq := _first(~fits & (query_lens != 0))) is not None:
            check.fail(
                f"query_lens[{seq}] is {int(query_lens[seq])} and kv_lens[{seq}] "
                f"{int(kv_lens[seq])}, but 0 <= query_len <= kv_len <= {longest}, "
                "a row of block_table, must hold"
            )
        if (total := int(query_lens.sum())) > tokens:
            check.fail(f"tokens is {tokens}, but must be at least sum(query_lens), {total}")
    if block_table.numel() == 0:
        return query_lens.new_full((tokens,), -1)

    ends = query_lens.clamp(0, tokens + 1).cumsum(0)
    index = torch.arange(tokens, device=ends.device)
    rows = torch.searchsorted(ends, index, right=True).clamp_(max=seqs - 1)
    live = fits[rows] & (index < ends[-1]) & (ends[-1] <= tokens)
    positions = (index + (kv_lens - ends)[rows]) * live
    columns = positions // block_size
    pages = block_table[rows, columns].long()
    # The slot of a larger page could wrap round, into a live one.
    is_page = (pages >= 0) & (pages < MAX_BLOCKS)
    if block_table.is_cpu and (token := _first(live & ~is_page)) is not None:
        check.fail(
            f"block_table[{int(rows[token])}, {int(columns[token])}] is {int(pages[token])}, "
            f"but the step writes there, so it must be from 0 to {MAX_BLOCKS - 1}"
        )
    return (pages * block_size + positions % block_size).masked_fill_(~(live & is_page), -1)


def _first(flags: Tensor) -> int | None:
    return int(flags.nonzero()[0]) if flags.any() else None
