"""What the operating system says about this machine: usable cores, cache sizes and optional instructions."""

import ctypes
import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tilewright.ir.errors import ArgumentError

MAX_THREADS = 256

_OPENMP_BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
_PF_FORKNOEXEC = 0x40
_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA = 158, 0x1023, 18
# By LLVM's name: the entry of the auxiliary vector, which is AT_HWCAP or AT_HWCAP2, and the bit.
_ARM_DOT_PRODUCTS = {"dotprod": (16, 20), "bf16": (26, 14)}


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


def allow_matrix_registers() -> bool:
    """Ask x86 Linux to let every thread of this process, and its forks, use AMX.

    It refuses if a thread's signal stack is too small to save those registers.
    """
    request = map(ctypes.c_long, (_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA))
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*request)


def arm_dot_products() -> list[str]:
    """Those that Linux reports for this Arm processor. LLVM does not ask for them."""
    if sys.platform != "linux":
        return []
    getauxval = ctypes.CDLL(None).getauxval
    return [name for name, (entry, bit) in _ARM_DOT_PRODUCTS.items() if getauxval(entry) >> bit & 1]


def default_thread_count() -> int:
    """TILEWRIGHT_NUM_THREADS, or else the least that the cores, the cgroups and OMP_NUM_THREADS allow."""
    if text := os.environ.get("TILEWRIGHT_NUM_THREADS", "").strip():
        if not text.isdecimal() or not 1 <= int(text) <= MAX_THREADS:
            raise ArgumentError(f"TILEWRIGHT_NUM_THREADS={text!r} must be a number from 1 to {MAX_THREADS}")
        return int(text)
    # It lists a count for each level of nesting. It is not our variable, so a bad value is not our error.
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    wanted = int(outermost) if outermost.isdecimal() else 0
    quotas = cgroup_quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))
    return min(len(usable_cores()), wanted or MAX_THREADS, MAX_THREADS, *quotas)


def openmp_binds_threads() -> bool:
    return sys.platform == "linux" and any(map(os.environ.get, _OPENMP_BINDING_VARIABLES))


def usable_cores() -> set[int]:
    """The affinity mask, as it was before an OpenMP library bound this thread to one of its places."""
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    cores = os.sched_getaffinity(0)
    places = list(_openmp_places()) if openmp_binds_threads() else []
    return cores.union(*places) if cores in places else cores


def _openmp_places() -> Iterator[set[int]]:
    """The places of each OpenMP library that is loaded. It drew them from the mask that it found."""
    with suppress(OSError, AttributeError):
        for path in set(re.findall(rb"/.*/lib[gi]?omp[^/\n]*", Path("/proc/self/maps").read_bytes())):
            library = ctypes.CDLL(os.fsdecode(path), os.RTLD_NOLOAD)
            for place in range(library.omp_get_num_places()):
                cores = (ctypes.c_int * library.omp_get_place_num_procs(place))()
                library.omp_get_place_proc_ids(place, cores)
                yield set(cores)


def was_forked() -> bool:
    """Whether Linux says that this process is a copy of its parent, and has run no new program since."""
    try:
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return False
    return bool(int(fields[6]) & _PF_FORKNOEXEC)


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
