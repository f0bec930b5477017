"""What the operating system says about this machine: usable cores and cache sizes."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tilewright.ir.errors import ArgumentError

MAX_THREADS = 256


class Caches(NamedTuple):
    """Data cache sizes. The defaults are on the small side of today's cores, for systems that do not tell."""

    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    l3_bytes: int = 8 << 20


@cache
def cache_sizes() -> Caches:
    sizes = {}
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        with suppress(OSError, ValueError):
            level, kind, size = ((folder / name).read_text().strip() for name in ("level", "type", "size"))
            if kind != "Instruction" and int(level) <= 3 and (kilobytes := int(size.removesuffix("K"))):
                sizes[f"l{level}_bytes"] = kilobytes << 10
    return Caches(**sizes)


def default_thread_count() -> int:
    """TILEWRIGHT_NUM_THREADS, or else as many threads as the affinity mask and the cgroup quota can run."""
    if text := os.environ.get("TILEWRIGHT_NUM_THREADS", "").strip():
        if not text.isdecimal() or not 1 <= int(text) <= MAX_THREADS:
            raise ArgumentError(f"TILEWRIGHT_NUM_THREADS={text!r} must be a number from 1 to {MAX_THREADS}")
        return int(text)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, MAX_THREADS, *cgroup_quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")))


def cgroup_quotas(membership: Path, root: Path) -> Iterator[int]:
    """The CPU quota, in cores rounded up, of each cgroup (v1 or v2) that this process is in or under."""
    try:
        lines = membership.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if not controllers:
            mount, files = root, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = root / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            with suppress(OSError, ValueError):  # no such level, or "max"
                words = " ".join((mount / folder / name).read_text() for name in files).split()
                quota_us, period_us = map(int, words)
                if quota_us > 0:
                    yield math.ceil(quota_us / period_us)
