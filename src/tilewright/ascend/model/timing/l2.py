"""What L2 holds between launches, and so what each launch fetches from HBM and writes back to it."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from tilewright.ascend.ir.binding import Binding
from tilewright.ascend.ir.tensors import Global
from tilewright.ascend.model.timing.survey import TensorUse, kept_share

_PROGRESS = np.linspace(1 / 16, 15 / 16, 8)
"""Points of a launch's run, at which to ask whether what it reads is still there."""
_NOTABLE_REFETCH = 0.5


class L2Traffic(NamedTuple):
    """What passes between L2 and HBM, in bytes of whole sectors."""

    read_bytes: int = 0
    """All that the cores load."""
    missed_bytes: int = 0
    """The part that comes from HBM."""
    refetched_bytes: int = 0
    """The part of that which the launch had fetched or stored before, and L2 had lost since."""
    written_back_bytes: int = 0
    left_dirty_bytes: int = 0
    """Stores that are still only in L2 at the end. Whatever runs next pays for writing them back."""

    @property
    def is_too_small(self) -> bool:
        """Whether most misses are on data that L2 has lost, which an order blocked for it would avoid."""
        return self.refetched_bytes > _NOTABLE_REFETCH * self.missed_bytes

    def then(self, later: L2Traffic) -> L2Traffic:
        return L2Traffic(*map(operator.add, self, later))._replace(left_dirty_bytes=later.left_dirty_bytes)


class _Held(NamedTuple):
    touched_bytes: float
    dirty_bytes: float


_Layer: TypeAlias = dict[Hashable, _Held]


class L2Outcome(NamedTuple):
    missed_share: Mapping[Global, float]
    waiting_share: Mapping[Global, float]
    """Of each tensor's reads: those that take HBM's bandwidth, and those that take its latency."""
    traffic: L2Traffic


class L2:
    """It drops what was used longest ago. Each launch leaves a layer, its arrays evenly mixed."""

    def __init__(self) -> None:
        self._layers: list[_Layer] = []  # the latest first

    def serve(
        self, binding: Binding, uses: Mapping[Global, TensorUse], arrays: Mapping[Global, Hashable]
    ) -> L2Outcome:
        """Run a launch. `arrays` names the tensors that other launches may have under the same name."""
        capacity = binding.program.chip.l2_bytes
        dirty_before = self._dirty_bytes(capacity)
        cached = {tensor: use for tensor, use in uses.items() if not tensor.bypass_l2}
        own_bytes = sum(_touched_bytes(binding, tensor, use) for tensor, use in cached.items())
        layer: _Layer = {}
        found, stored = dict.fromkeys(uses, 0.0), 0.0
        for tensor, use in cached.items():
            name = arrays.get(tensor, object())
            kept, held = self._find(name, own_bytes, capacity)
            found[tensor] = kept * min(1, held.touched_bytes / max(1, binding.places[tensor].size_bytes))
            mine = layer.get(name, _Held(0, 0))
            dirty_bytes = max(mine.dirty_bytes, kept * held.dirty_bytes)
            stored += max(0, use.written_bytes - dirty_bytes)
            touched_bytes = max(
                mine.touched_bytes + _touched_bytes(binding, tensor, use), kept * held.touched_bytes
            )
            layer[name] = _Held(touched_bytes, max(dirty_bytes, use.written_bytes))
        older = [{name: held for name, held in each.items() if name not in layer} for each in self._layers]
        self._layers = [each for each in (layer, *older) if each]
        while sum(map(_size_bytes, self._layers[:-1])) > capacity:
            self._layers.pop()

        missed = {t: use.first_read_bytes * (1 - found[t]) + use.refetched_bytes for t, use in uses.items()}
        dirty_after = self._dirty_bytes(capacity)
        past_l2 = sum(use.written_bytes for tensor, use in uses.items() if tensor.bypass_l2)
        figures = (
            sum(use.read_bytes for use in uses.values()),
            sum(missed.values()),
            sum(use.refetched_bytes for use in uses.values()),
            max(0, dirty_before + stored - dirty_after) + past_l2,
            dirty_after,
        )
        return L2Outcome(
            {t: missed[t] / max(1, use.read_bytes) for t, use in uses.items()},
            {
                t: use.waiting_share * missed[t] / max(1, use.first_read_bytes + use.refetched_bytes)
                for t, use in uses.items()
            },
            L2Traffic(*map(round, figures)),
        )

    def _find(self, name: Hashable, own_bytes: float, capacity: int) -> tuple[float, _Held]:
        """How much of an array is still there when a launch goes through it, in the same order."""
        depth_bytes = 0.0
        for layer in self._layers:
            if name in layer:
                distances = depth_bytes + (1 - _PROGRESS) * _size_bytes(layer) + _PROGRESS * own_bytes
                return float(kept_share(distances, capacity).mean()), layer[name]
            depth_bytes += _size_bytes(layer)
        return 0, _Held(0, 0)

    def _dirty_bytes(self, capacity: float) -> float:
        dirty_bytes = 0.0
        for layer in self._layers:
            share = min(1, max(0, capacity) / max(1, _size_bytes(layer)))
            dirty_bytes += share * sum(held.dirty_bytes for held in layer.values())
            capacity -= _size_bytes(layer)
        return dirty_bytes


def _touched_bytes(binding: Binding, tensor: Global, use: TensorUse) -> float:
    return min(binding.places[tensor].size_bytes, use.first_read_bytes + use.written_bytes)


def _size_bytes(layer: _Layer) -> float:
    return sum(held.touched_bytes for held in layer.values())
