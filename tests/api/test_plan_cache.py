"""The plan cache is bounded, evicts gradually, and keeps nothing alive for a function that is gone."""

import gc
import weakref

import numpy as np

import tilewright as tw
from tilewright.compiler import cache


def test_a_cycle_over_a_few_more_keys_than_fit_mostly_hits(monkeypatch):
    monkeypatch.setattr(cache, "MAX_ENTRIES", 100)
    monkeypatch.setattr(cache, "_tables", [])
    tables, misses = [cache.CacheTable(), cache.CacheTable()], 0
    for key in [*range(110)] * 20:
        if key not in tables[key % 2]:
            tables[key % 2].remember(key, None)
            misses += 1
    assert sum(map(len, tables)) == 100
    assert misses < 110 * 20 * 0.3


def test_plans_die_with_their_function():
    def scaled(x, gain=np.ones(5)):  # noqa: B008
        return x * gain

    fused, gain = tw.fuse(scaled), weakref.ref(scaled.__defaults__[0])
    fused(np.ones(5))
    del fused, scaled
    gc.collect()
    assert gain() is None
