"""Instruction sets as data. Kernels ask one about its capabilities, never about its name."""

import os
from dataclasses import dataclass, replace
from functools import cache

import llvmlite.binding as llvm

from tilewright.cpu import host
from tilewright.ir.dtypes import DType
from tilewright.ir.errors import UnsupportedError

_AMX_FEATURES = ("amx-tile", "amx-bf16", "amx-int8")


@dataclass(frozen=True)
class Isa:
    name: str
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    has_fma: bool
    converts_float16: bool
    masks_from_bytes: int | None  # the narrowest lane that one instruction loads or stores under a mask

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def looks_up_lanes(self) -> bool:
        """Whether one instruction shuffles 32-bit lanes by indices known only at run time."""
        return self.is_x86 and self.vector_bytes >= 32

    @property
    def looks_up_bytes(self) -> bool:
        """Whether one instruction shuffles the bytes of a whole register, and zeroes those under a mask."""
        return self.vector_bytes == 64 and self._has("avx512vbmi")

    @property
    def converts_bfloat16(self) -> bool:
        return self.vector_bytes == 64 and self._has("avx512bf16")

    @property
    def dots_bfloat16(self) -> bool:
        """Whether one instruction adds two products of bfloat16 to each float32 lane."""
        return self.converts_bfloat16 or self._has("bf16")

    @property
    def dots_bytes(self) -> bool:
        """Whether one instruction adds four products of bytes to each int32 lane."""
        return self._has("avx512vnni" if self.vector_bytes == 64 else "avxvnni") or self._has("dotprod")

    @property
    def dots_unlike_bytes(self) -> bool:
        """Whether such a product is of a signed byte and an unsigned one. Otherwise the two are alike."""
        return self.is_x86

    @property
    def multiplies_bytes(self) -> bool:
        """Whether one instruction gives each int16 lane two such products."""
        return self.is_x86 and self.vector_bytes >= 32

    @property
    def multiplies_matrices(self) -> bool:
        """Whether it has a unit that multiplies small matrices of bfloat16 or of bytes."""
        return self.converts_bfloat16 and all(map(self._has, _AMX_FEATURES))

    @property
    def throttles_pages(self) -> bool:
        """Whether it keeps only a few lines of one page in flight from memory, as Intel's cores do."""
        return not self.cpu.startswith("znver")

    def _has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.itemsize

    def has_masks(self, itemsize: int) -> bool:
        return self.masks_from_bytes is not None and itemsize >= self.masks_from_bytes


_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"

AVX512 = Isa("avx512", _X86, "x86-64-v4", "", 64, 32, True, True, 1)
AVX2 = Isa("avx2", _X86, "x86-64-v3", "", 32, 16, True, True, 4)
NEON = Isa("neon", _ARM, "generic", "+neon", 16, 32, True, True, None)
GENERIC = Isa("generic", _X86, "generic", "", 16, 16, False, False, None)

# Widest first, each with the host features that it needs.
_AVX2_FEATURES = {"avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe"}
_REQUIRED_FEATURES = {
    AVX512: _AVX2_FEATURES | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"},
    AVX2: _AVX2_FEATURES,
    NEON: {"neon"},
    GENERIC: set(),
}


@cache
def runnable_isas() -> tuple[Isa, ...]:
    """What this host can run, widest first. The widest is tuned for this very processor."""
    triple = llvm.get_process_triple()
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot read them on every system
        features = llvm.FeatureMap()
    present = {name for name, enabled in features.items() if enabled}
    if triple.startswith(("aarch64", "arm64")):
        present.add("neon")
    widest, *others = (
        replace(isa, triple=triple) for isa, required in _REQUIRED_FEATURES.items() if required <= present
    )
    if widest.is_x86 and others:
        widest = replace(widest, cpu=llvm.get_host_cpu_name(), features=features.flatten())
        if widest.multiplies_matrices and not host.allow_matrix_registers():
            widest = replace(widest, features=widest.features.replace("+amx-", "-amx-"))
    elif not widest.is_x86 and "neon" in present:
        widest = replace(widest, features=",+".join([widest.features, *host.arm_dot_products()]))
    return widest, *others


@cache
def host_isa() -> Isa:
    """The widest instruction set that the host runs, unless TILEWRIGHT_ISA names another."""
    runnable = {isa.name: isa for isa in runnable_isas()}
    name = os.environ.get("TILEWRIGHT_ISA", "").strip().lower() or next(iter(runnable))
    if name not in runnable:
        raise UnsupportedError(f"TILEWRIGHT_ISA={name!r}, and this processor runs only {', '.join(runnable)}")
    return runnable[name]
