"""What a runner keeps of a model from one call to the next: its cache and its compiled code."""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from octavo.runner._cache import KvCache
from octavo.runner._families import list_layers
from octavo.runner._fingerprint import Structure, Watch, checksum
from octavo.runner._model import PagedModel, twin
from octavo.runner._settings import Settings
from octavo.runner._support import check_compilable, check_device, check_model

_log = logging.getLogger("octavo.runner")


@dataclass(frozen=True)
class _Kept:
    """A cache between calls, and the model as it was when the cache was filled."""

    cache: KvCache
    structure: Structure
    checksum: list[int]


# A model on its cache, for one call. It has no watch if the caller cannot change it meanwhile.
Loan = tuple[PagedModel, Watch | None]


class Resident:
    def __init__(self, model: PreTrainedModel, settings: Settings, role: str) -> None:
        for layer in dict.fromkeys(list_layers(model, settings)):
            layer.plan(settings, 1, 1)  # It refuses what Octavo lacks on this device.
        check_device(model, settings.device)
        self.model, self._settings, self._role = model, settings, role
        self._idle: list[_Kept] = []  # At most one.
        self._compiled: tuple[torch.nn.Module, Structure] | None = None
        # Equal bits are promised on the CPU alone, and a draft model's decide no token.
        self._may_warn = role == "model" and not settings.on_gpu
        self._decoder()

    def __reduce__(self) -> tuple[type["Resident"], tuple[PreTrainedModel, Settings, str]]:
        """A copy starts with no cache."""
        return Resident, (self.model, self._settings, self._role)

    def clear_cache(self) -> None:
        # A running call gives its cache back to the old list, which no later call reads.
        self._idle = []

    @contextmanager
    def lend(
        self, lengths: Sequence[int], prompts: Sequence[list[int]], watched: bool
    ) -> Iterator[Loan]:
        """Lend the idle cache, or a new one if there is none, as when calls overlap.

        The cache is out of `_idle` while it is in use. If an interrupt leaves it half updated, it
        is never put back.
        """
        watch = Watch(self.model) if watched else None
        idle, structure = self._idle, watch.structure if watch else Structure(self.model)
        contents = self._checksum(structure)
        cache = self._take(idle, structure, contents)
        if cache is None:
            check_model(self.model, self._role)
            check_device(self.model, self._settings.device)
        decoder = self._decoder()
        cache = cache or KvCache(self.model, lengths, self._settings, prompts)
        try:
            cache.make_room(lengths, prompts)
            if cache.rope_limit is not None and max(lengths) > cache.rope_limit:
                self._warn(f"its RoPE depends on a prompt's length past {cache.rope_limit} tokens")
            yield PagedModel(self.model, cache, decoder, self._warn), watch
        finally:
            is_wanted = self._settings.prefix_cache or self._settings.captures
            # A stream may be dropped as Python exits, when torch can no longer make a view.
            if cache.intact and is_wanted and not sys.is_finalizing():
                cache.free_all()
                # The watch reads only a sample, so steps may have run on other weights.
                if watched and self._checksum(structure) != contents:
                    cache.forget_prefixes()
                idle[:] = [_Kept(cache, structure, contents)]

    def _warn(self, reason: str) -> None:
        if self._may_warn:
            self._may_warn = False
            _log.warning(
                "equal bits are not promised for %s: %s", type(self.model).__name__, reason
            )

    def _checksum(self, structure: Structure) -> list[int]:
        """Only cached prefixes depend on the weights' contents."""
        return checksum(structure) if self._settings.prefix_cache else []

    @staticmethod
    def _take(idle: list[_Kept], structure: Structure, contents: list[int]) -> KvCache | None:
        """The idle cache, without whatever a change to the model has made stale."""
        try:
            kept = idle.pop()
        except IndexError:
            return None
        if not structure.matches(kept.structure):
            return None
        # The versions also show a write that another thread made and undid during the last call.
        if (contents, structure.versions) != (kept.checksum, kept.structure.versions):
            kept.cache.forget_prefixes()
        return kept.cache

    def _decoder(self) -> torch.nn.Module | None:
        """The compiled decoder, if one is wanted. A new structure is compiled anew."""
        if not self._settings.compile:
            return None
        base = self.model.base_model
        if self._compiled is None or not self._compiled[1].matches(Structure(base)):
            from octavo.runner._compile import CompiledDecoder  # Inductor is slow to import.

            check_compilable(self.model)
            layers = list_layers(self.model, self._settings)
            decoder = CompiledDecoder(twin(self.model), layers, self._settings.buckets or ())
            self._compiled = decoder, Structure(base)
            self._warn("compiled code orders its sums by the bucket")
        return self._compiled[0]
