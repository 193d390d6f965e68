"""What a runner keeps of a model from one call to the next: its cache and its compiled code."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from transformers import PreTrainedModel

from octavo.runner._cache import KvCache
from octavo.runner._families import list_layers
from octavo.runner._model import PagedModel, twin
from octavo.runner._settings import Settings
from octavo.runner._support import check_device


class Resident:
    def __init__(self, model: PreTrainedModel, settings: Settings) -> None:
        for layer in dict.fromkeys(list_layers(model, settings)):
            layer.plan(settings, 1, 1)  # It refuses what Octavo lacks on this device.
        self._model, self._settings = model, settings
        self._idle: list[KvCache] = []  # At most one.
        self._decoder: torch.nn.Module | None = None
        self._places: object = None
        self._versions: object = None
        self._follow_weights()

    def __reduce__(self) -> tuple[type["Resident"], tuple[PreTrainedModel, Settings]]:
        """A copy starts with no cache."""
        return Resident, (self._model, self._settings)

    def clear_cache(self) -> None:
        # A call that is still running gives its cache back to the old list, so to nobody.
        self._idle = []

    @contextmanager
    def lend(self, lengths: Sequence[int]) -> Iterator[PagedModel]:
        """The model, with a cache for one call. A call that overlaps another gets a new one."""
        self._follow_weights()
        idle = self._idle
        if idle and not idle[0].reuse(lengths):
            idle.clear()
        cache = idle.pop() if idle else KvCache(self._model, lengths, self._settings)
        try:
            yield PagedModel(self._model, cache, self._decoder)
        finally:
            cache.free_all()
            if self._settings.prefix_cache or self._settings.captures:
                idle[:] = [cache]

    def _follow_weights(self) -> None:
        """Weights that were written make the cache stale; replaced ones, the compiled code too."""
        weights = [*self._model.parameters(), *self._model.buffers()]
        # An address alone is not enough: a new weight may be given that of a freed one.
        places = [
            (weakref.ref(weight.untyped_storage()), weight.data_ptr(), weight.dtype, weight.shape)
            for weight in weights
        ]
        versions = [weight._version for weight in weights if not weight.is_inference()]
        if places != self._places:
            check_device(self._model, self._settings.device)
        if (places, versions) != (self._places, self._versions):
            self.clear_cache()
        if places != self._places and self._settings.compile:
            from octavo.runner._compile import CompiledDecoder  # Inductor is slow to import.

            layers = list_layers(self._model, self._settings)
            self._decoder = CompiledDecoder(twin(self._model), layers, self._settings.buckets or ())
        self._places, self._versions = places, versions
