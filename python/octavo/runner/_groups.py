"""The layers of models that compress each group of `ratio` consecutive tokens into one key.

A group's key lies in the page of the group's last token, and is written with that token. So
rollback, forks and the prefix cache treat it as they treat that token's own key.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo.runner._layers import Indexer, Latent, Layer, Storage, Unit
from octavo.runner._settings import Settings


def _tensor(array: Any) -> Tensor:
    return array if isinstance(array, Tensor) else torch.from_numpy(array)


def keys_per_block(page_size: int, ratio: int) -> int:
    """The kernels' block size. Unless groups fill a page exactly, each key is a block to them."""
    return 1 if page_size % ratio else page_size // ratio


@dataclass(frozen=True, eq=False, kw_only=True)
class _Grouped(Layer):
    """Its cache has a row for each group, in pages of `page_size` tokens."""

    page_size: int
    ratio: int

    @property
    def _rows(self) -> int:
        return -(-self.page_size // self.ratio)

    def plan(self, settings: Settings, count: int, longest: int) -> Any:
        return super().plan(settings, count * self._rows // self.spec.block_size, longest)

    def _table(self, pages: Any) -> Any:
        """The table of the kernels' blocks, from the table of pages."""
        if self.page_size % self.ratio == 0:
            return pages
        pages = _tensor(pages)
        tokens = pages.shape[1] * self.page_size
        last = torch.arange(0, tokens, self.ratio, device=pages.device) + self.ratio - 1
        last = last.clamp(max=tokens - 1)
        return pages[:, last // self.page_size] * self._rows + last % self.page_size // self.ratio

    def blocks(self, cache: Tensor) -> Tensor:
        return cache.view(-1, self.spec.block_size, cache.shape[2])


class GroupIndexer(_Grouped, Indexer):
    """It takes a key for each token, and keeps those of the tokens that end a group."""

    def _units(self) -> list[Unit]:
        return [((self._rows, self.spec.head_dim), self.dtype)]

    def bind(self, plan: Any, scratch: Tensor, /, *step: Any) -> Any:
        *lengths, pages = step
        return super().bind(plan, scratch, *lengths, self._table(pages))

    def run(self, binding: Any, storage: Storage, out: Tensor, /, *inputs: Any) -> None:
        super().run(binding, [self.blocks(*storage)], out, *inputs)


class CompressedKeys(_Grouped, Latent):
    """DeepSeek V4's second cache, which the `WindowLatent` that `reads` it also writes.

    Its spec is a shard that holds the last position of each group.
    """

    called = False

    def _units(self) -> list[Unit]:
        # On CUDA, a block of records must start on a multiple of 16 bytes.
        size = self.spec.block_size * self.spec.row_size
        padding = -size % 16 if self.spec.kv_format else 0
        return [((self._rows // self.spec.block_size, size + padding), self._stored_dtype())]

    def blocks(self, cache: Tensor) -> Tensor:
        rows, size = self.spec.block_size, self.spec.row_size
        return cache.flatten(0, 1)[:, : rows * size].view(-1, rows, size)

    def bind(self, plan: Any, scratch: Tensor, /, *step: Any) -> Any:
        *lengths, pages = step
        table = self._table(pages)
        return super().bind(plan, scratch, *lengths, table), table


class WindowLatent(Latent):
    """DeepSeek V4's attention: a window, compressed keys and sinks in one softmax."""

    def run(self, binding: Any, storage: Any, out: Tensor, /, *inputs: Any) -> None:
        q, kv, compressed, indices, sinks, scale = inputs
        cache, extra = storage[0], {}
        binding.append(kv.to(self.dtype), cache)
        if self.reads:
            layer, (writer, table), own = storage[1]
            blocks = layer.blocks(*own)
            writer.append(compressed.to(self.dtype), blocks)
            extra = {"extra_kv_cache": blocks, "extra_block_table": table, "extra_indices": indices}
        binding.run(q.to(self.dtype), cache, scale=scale, sinks=sinks, out=out, **extra)


class CompressorSpec(NamedTuple):
    head_dim: int
    ratio: int
    overlaps: bool  # Whether a key also draws on the group before its own.
    block_size: int
    dtype: str


class _Groups(NamedTuple):
    """Where a step's tokens lie in a `Compressor`'s cache, and the groups that they finish."""

    slots: Tensor  # [live tokens]
    ends: Tensor  # [groups]: the token of the step that ends each.
    members: Tensor  # [groups, window]: the slots of the tokens that each is made from.
    absent: Tensor  # [groups, window]: true for a place before the start of the sequence.

    def check(self) -> None:
        """The layers that share its lengths check them."""


class Compressor(Layer):
    """DeepSeek V4's pooling: each channel of a group is a softmax-weighted mean of its tokens'.

    Its cache has each token's ``[values | gates]``. Its window is the tokens that one key is made
    from, so a request holds the pages of its unfinished group, and gives the earlier ones back.
    """

    spec: CompressorSpec
    capturable = False  # The number of groups changes from step to step.

    def _units(self) -> list[Unit]:
        width = 2 * (1 + self.spec.overlaps) * self.spec.head_dim
        return [((self.spec.block_size, width), self.dtype)]

    def plan(self, _settings: Settings, _count: int, _longest: int) -> None:
        """It runs in torch."""

    def bind(self, _plan: Any, _scratch: Tensor, /, *step: Any) -> _Groups:
        query_lens, kv_lens, table = (_tensor(array).long() for array in step)
        size, ratio, device = self.spec.block_size, self.spec.ratio, table.device
        seqs = torch.repeat_interleave(query_lens)
        positions = torch.arange(len(seqs), device=device) + (kv_lens - query_lens.cumsum(0))[seqs]
        [ends] = torch.where(positions % ratio == ratio - 1)
        window = (1 + self.spec.overlaps) * ratio
        members = positions[ends, None] + torch.arange(1 - window, 1, device=device)

        def slots(seqs: Tensor, positions: Tensor) -> Tensor:
            return table[seqs, positions // size] * size + positions % size

        places = slots(seqs[ends, None], members.clamp(min=0))
        return _Groups(slots(seqs, positions), ends, places, members < 0)

    def new_out(self, x: Tensor, *_: Any) -> Tensor:
        return x.new_zeros((len(x), self.spec.head_dim))

    def run(self, groups: _Groups, storage: Storage, out: Tensor, /, *inputs: Any) -> None:
        """Only the rows of tokens that end a group get a result."""
        x, position_bias = inputs
        rows = storage[0].flatten(0, 1)
        rows[groups.slots] = x[: len(groups.slots)]
        if not len(groups.ends):
            return
        values, gates = rows[groups.members].chunk(2, -1)
        gates = gates + position_bias.repeat(1 + self.spec.overlaps, 1)
        if self.spec.overlaps:  # A token's first channels serve the next group, the rest its own.
            ratio, width = self.spec.ratio, self.spec.head_dim
            values, gates = (
                torch.cat([each[:, :ratio, :width], each[:, ratio:, width:]], 1)
                for each in (values, gates)
            )
            gates.masked_fill_(groups.absent[..., None], -torch.inf)
        # Along a contiguous last axis, torch's softmax and sum ignore the other groups.
        weights = gates.mT.contiguous().softmax(-1, dtype=torch.float32)
        out[groups.ends] = weights.mul_(values.mT).sum(-1).to(out.dtype)
