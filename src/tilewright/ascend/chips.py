"""The chips, as frozen data. Code asks a chip for a capability or a capacity, never for its name.

The figures come from Huawei's public repositories, keyed in the comments as:

ARCH  cannmirror/asc-devkit, the architecture specifications of the programming guide
API   the same repository, the API reference and its theoretical-performance appendix
TUNE  the same repository, the guide to tuning operators
SPEC  Ascend/AscendNPU-IR, NPUTargetSpec.td
INI   hicann/runtime, the file for each chip in src/platform/platform_config
MSOP  the msopmodeling 1.0.9 package, tilesim/core/config/arc_config
PTO   hw-native-sys/pto-isa, the cost model
FIT   fitted to published profiler readings by benchmarks/ascend/fit.py
READ  read off a few of those readings
GUESS no figure is published; docs/timing-model.md lists these
"""

from __future__ import annotations

import dataclasses
import difflib
import enum
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilewright.ir.errors import ArgumentError, ArgumentTypeError

KIB = 1024
MIB = 1024 * KIB
BLOCK_BYTES = 32
"""The unit in which on-chip memory is addressed by DMA and vector instructions."""
REPEAT_BYTES = 256
"""What the vector unit takes in one step."""
CACHE_LINE_BYTES = 64
"""A line of the scalar unit's private cache of GM."""


class Pipe(enum.IntEnum):
    """A queue of one core. The scalar unit `S` issues to the others, which then run independently."""

    S = 0
    V = 1
    M = 2
    MTE1 = 3
    MTE2 = 4
    MTE3 = 5
    FIX = 6


class Memory(enum.StrEnum):
    """Device memory, or one of a core's own buffers."""

    GM = "GM"
    UB = "UB"
    L1 = "L1"
    L0A = "L0A"
    L0B = "L0B"
    L0C = "L0C"
    BT = "BT"

    @property
    def alignment_bytes(self) -> int:
        """Where a buffer may start. L0C and BT have Mmad's figures (kernel_operator_mm_check.h)."""
        return _ALIGNMENT_BYTES[self]


_ALIGNMENT_BYTES = {"GM": 1, "UB": 32, "L1": 32, "L0A": 512, "L0B": 512, "L0C": 1024, "BT": 128}


class Core(enum.StrEnum):
    """The kind of core that a kernel runs on. A `MIXED` block is a cube core and two vector cores."""

    VECTOR = "vector"
    CUBE = "cube"
    MIXED = "mixed"

    @property
    def pipes(self) -> tuple[Pipe, ...]:
        if self is Core.VECTOR:
            return (Pipe.S, Pipe.V, Pipe.MTE2, Pipe.MTE3)
        return (Pipe.S, Pipe.M, Pipe.MTE1, Pipe.MTE2, Pipe.MTE3, Pipe.FIX) if self is Core.CUBE else (*Pipe,)

    @property
    def memories(self) -> tuple[Memory, ...]:
        cube = (Memory.L1, Memory.L0A, Memory.L0B, Memory.L0C, Memory.BT)
        return {Core.VECTOR: (Memory.UB,), Core.CUBE: cube, Core.MIXED: (Memory.UB, *cube)}[self]


SUB_BLOCKS = 2
"""The vector cores beside each cube core."""


@dataclass(frozen=True, kw_only=True)
class Timing:
    """The parameters of the timing model. Cycles are the core's; a TB is 10^12 bytes."""

    launch_us: float
    """From the launch to the first instruction."""
    core_launch_us: float
    block_launch_us: float = 0.0095  # READ: the slope of the empty kernels on the 950
    """What each core in use, and each block, adds to that."""
    hbm_tb_per_s: float
    l2_tb_per_s: float
    """The two bandwidths that all cores share."""
    l2_duplex_gain: float = 1
    """What L2 passes in loads and stores together, over what it gives to loads alone."""
    idle_credit: float = 0.58  # GUESS: about the 950's
    """How much of the bandwidth that a core leaves idle it gets back later: 0 in lockstep with the others."""
    load_bytes_per_cycle: float
    store_bytes_per_cycle: float
    """One core's ports to GM."""
    load_latency_cycles: float
    store_latency_cycles: float
    hit_latency_cycles: float = 300
    """From a request to its answer: for a load from HBM, for a store, and for a load that L2 serves."""
    requests_in_flight: float = 64
    """How many a core's port may have unanswered. A request is a row, or 512 B of a longer one."""
    copy_cycles: float
    row_cycles: float = 1  # GUESS: a request a cycle
    """The least time for which a copy, and each of its rows, holds the port."""
    sector_bytes: int = 128
    """GM is moved in whole sectors (ARCH)."""
    misaligned_row_bytes: float
    """The most bandwidth that a row loses by starting inside a sector."""
    hbm_row_bytes: float = 16
    """The bandwidth that HBM loses by going to another row."""
    hbm_turnaround: float = 0.5
    """What it loses by changing between reads and writes, for each byte of whichever there are fewer."""
    uncached_row_bytes: float
    """The least bandwidth that a row takes when it bypasses L2, which would keep the rest of the burst."""
    same_address_slowdown: float
    """How much longer a read past L2 takes when all blocks make it at once, and are served in turn."""
    pairs_share_reads: bool = False
    """Whether the two vector cores beside a cube core take one turn then, so that cubes fare no better."""
    vector_start_cycles: float
    vector_drain_cycles: float = 12  # PTO
    second_source_cycles: float
    """What reading a second operand from UB adds to each repeat."""
    bank_period_bytes: int
    """Operands a multiple of this apart share UB banks and are read in turn; 0 if banks have two ports."""
    scalar_cycles: float = 1  # GUESS
    """One scalar operation, or the issue of one instruction."""
    cross_core_cycles: float = 300
    cross_block_cycles: float = 900  # GUESS: a few round trips to L2
    """From the set of a cross-core flag until its block sees it, and at least until the others do."""
    scalar_ub_cycles: float
    scalar_gm_cycles: float = 30  # GUESS
    """A scalar access to UB, and one to GM averaged over cache hits and misses."""
    transcendental_lanes: int
    """Elements per cycle of Div, Sqrt, Exp and Ln."""
    gather_bytes_per_cycle: float
    reduce_repeat_cycles: float
    """What ReduceRepeat takes for 256 B."""
    precise_div_cycles: float = 21  # GUESS: what the model of VFs gives for the vendor's sequence
    """What Div takes for 256 B in its high-precision mode."""
    vf_window_instructions: float = 176  # FIT
    """A VF's loop that runs n instructions with a latency of l cycles takes n * l / this for each trip."""
    vf_loop_cycles: float = 6.3  # FIT
    """From the start of one loop in a VF to that of the next, at least."""
    l0a_bytes_per_cycle: float = 256  # API
    l0b_bytes_per_cycle: float
    bt_bytes_per_cycle: float = 32  # API
    direct_bytes_per_cycle: float = 128  # API, for L0C to UB; GUESS for UB to L1
    l1_latency_cycles: float
    """The three ways out of L1, the direct paths, and the time from a load's last byte until its use."""
    mmad_start_cycles: float = 9  # READ: what the Mmad pipelines keep the cube busy beyond their arithmetic
    mmad_latency_cycles: float = 85  # READ: the same on the 950 when each Mmad runs alone
    float32_depth_per_cycle: int
    """How far along k the cube takes 16 x 16 sums in a cycle. For the 16-bit floats it is 16."""


@dataclass(frozen=True, kw_only=True)
class Chip:
    """A target: its cores, capacities, capabilities and timing. `derive` makes a variant."""

    name: str
    architecture: int
    """The value of `__NPU_ARCH__`."""
    vector_cores: int
    cube_cores: int
    clock_ghz: float
    ub_bytes: int
    l1_bytes: int
    l0a_bytes: int
    l0b_bytes: int
    l0c_bytes: int
    bt_bytes: int
    l2_bytes: int
    flag_ids: int
    """Ids per pair of pipes that a static-tensor kernel may use."""
    mutex_ids: int
    """0 on a chip without mutexes."""
    has_vector_registers: bool
    """Whether it runs VFs. Its plain vector calls are then built from them, and refuse a count of 0."""
    has_flexible_dma: bool
    """Whether DataCopyPad has signed 64-bit strides and the compact mode."""
    vector_move_bytes: tuple[int, ...]
    """The element widths of Duplicate, Brcb and Gather."""
    l0a_layout: str
    has_matrix_loads: bool
    """Whether LoadData takes LoadData2DParamsV2, which moves and transposes a whole NZ tile."""
    bias_dtypes: tuple[str, ...]
    bias_unit_bytes: int
    """What a copy to the bias table takes, and the unit of its length."""
    timing: Timing
    has_direct_paths: bool = False
    """Whether a mixed block moves L0C to UB and UB to L1, and a cross-core wait can stall one pipe alone."""

    def __post_init__(self) -> None:
        counts = ("vector_cores", "cube_cores", "flag_ids", "l2_bytes")
        for field in (*counts, *(f"{memory.lower()}_bytes" for memory in Memory if memory != Memory.GM)):
            value = getattr(self, field)
            if not isinstance(value, int) or value < 1:
                raise ArgumentError(f"a chip's {field} must be a positive integer, not {value!r}")
        if not isinstance(self.mutex_ids, int) or self.mutex_ids < 0:
            raise ArgumentError(f"a chip's mutex_ids must be 0 or a positive integer, not {self.mutex_ids!r}")
        if not isinstance(self.timing, Timing):
            raise ArgumentTypeError("a chip's timing is a Timing: use dataclasses.replace(chip.timing, ...)")
        if not (isinstance(self.clock_ghz, int | float) and self.clock_ghz > 0):
            raise ArgumentError(f"a chip's clock_ghz must be positive, not {self.clock_ghz!r}")

    def __str__(self) -> str:
        return self.name

    @property
    def has_float8(self) -> bool:
        """Whether it converts and multiplies the 8-bit floats, E4M3 and E5M2."""
        return self.architecture == 3510

    def cores(self, core: Core) -> int:
        """How many blocks of that kind run at once."""
        if core is Core.MIXED:
            return max(1, min(self.cube_cores, self.vector_cores // SUB_BLOCKS))
        return self.vector_cores if core is Core.VECTOR else self.cube_cores

    def capacity_bytes(self, memory: Memory) -> int:
        capacity: int = getattr(self, f"{memory.lower()}_bytes")
        return capacity

    def derive(self, **changes: Any) -> Chip:
        """This chip with some fields changed, such as `derive(name="half", vector_cores=24)`."""
        fields = [field.name for field in dataclasses.fields(self)]
        if unknown := sorted(changes.keys() - fields):
            raise ArgumentError(f"a chip has no field {unknown[0]!r}; it has {', '.join(fields)}")
        # A sweep over np.arange gives NumPy's numbers.
        changes = {name: x.item() if isinstance(x, np.generic) else x for name, x in changes.items()}
        return dataclasses.replace(self, **{"name": f"{self.name} (derived)", **changes})


ASCEND950 = Chip(
    name="ascend950",
    architecture=3510,
    vector_cores=64,  # SPEC
    cube_cores=32,  # SPEC
    clock_ghz=1.65,  # the samples of asc-devkit
    ub_bytes=248 * KIB,  # SPEC: 256 KiB, less 8 KiB for register spills and API scratch
    l1_bytes=512 * KIB,  # SPEC, as are the three below
    l0a_bytes=64 * KIB,
    l0b_bytes=64 * KIB,
    l0c_bytes=256 * KIB,
    bt_bytes=4 * KIB,  # the platform description in the tests of hicann/ops-nn, as is L2
    l2_bytes=128 * MIB,
    flag_ids=6,  # API
    mutex_ids=28,  # API
    has_vector_registers=True,
    has_flexible_dma=True,
    vector_move_bytes=(1, 2, 4, 8),
    l0a_layout="NZ",
    has_matrix_loads=True,
    bias_dtypes=("float16", "bfloat16", "float32"),
    bias_unit_bytes=32,
    has_direct_paths=True,
    timing=Timing(
        launch_us=2.3,  # READ: what the read-only runs take beyond their MTE2 time
        core_launch_us=0,  # READ: the empty kernels grow with their blocks alone
        hbm_tb_per_s=1.63,  # READ: the fastest read of a whole matrix
        l2_tb_per_s=5.55,  # FIT
        load_bytes_per_cycle=97.4,  # FIT
        store_bytes_per_cycle=100,  # INI
        store_latency_cycles=189,  # FIT
        load_latency_cycles=684,  # FIT
        copy_cycles=39.4,  # FIT
        misaligned_row_bytes=49.1,  # FIT
        uncached_row_bytes=128,  # READ: no run shows a loss
        same_address_slowdown=1.02,  # READ: one shared read against its rotated twin
        pairs_share_reads=True,  # READ: that read takes as long on 32 cube cores as on 64 vector cores
        requests_in_flight=201,  # FIT
        hit_latency_cycles=189,  # FIT
        cross_core_cycles=157,  # FIT
        vector_start_cycles=23,  # PTO
        second_source_cycles=0.99,  # READ: the vector time of the adds
        bank_period_bytes=0,  # ARCH
        scalar_ub_cycles=9,  # FIT
        transcendental_lanes=32,  # API: 16 on each of two ports
        reduce_repeat_cycles=1,  # API
        gather_bytes_per_cycle=128,  # API
        l0b_bytes_per_cycle=256,  # API
        l1_latency_cycles=44.1,  # FIT
        float32_depth_per_cycle=1,  # API
        hbm_turnaround=0.38,  # FIT
        hbm_row_bytes=11.8,  # FIT
        mmad_latency_cycles=76.6,  # FIT
        idle_credit=0.698,  # FIT
        vf_window_instructions=196,  # FIT
        vf_loop_cycles=6.23,  # FIT
    ),
)

ASCEND910B = Chip(
    name="ascend910b",
    architecture=2201,
    vector_cores=48,  # SPEC, for the 910B1
    cube_cores=24,  # SPEC
    clock_ghz=1.85,  # INI
    ub_bytes=192 * KIB,  # SPEC, as are the four below
    l1_bytes=512 * KIB,
    l0a_bytes=64 * KIB,
    l0b_bytes=64 * KIB,
    l0c_bytes=128 * KIB,
    bt_bytes=1 * KIB,  # INI
    l2_bytes=192 * MIB,  # INI
    flag_ids=6,  # API
    mutex_ids=0,
    has_vector_registers=False,
    has_flexible_dma=False,
    vector_move_bytes=(2, 4),
    l0a_layout="ZZ",
    has_matrix_loads=False,
    bias_dtypes=("float16", "float32"),
    bias_unit_bytes=64,
    timing=Timing(
        launch_us=0.47,  # READ: what the runs on one core take beyond that core's time
        core_launch_us=0.033,  # READ: the least that a run on all cores takes beyond their mean time
        hbm_tb_per_s=1.44,  # FIT
        l2_tb_per_s=5.12,  # FIT
        l2_duplex_gain=1.35,  # TUNE: about 7 TB/s, where the samples give 5.2 for loads
        load_bytes_per_cycle=80.1,  # FIT
        store_bytes_per_cycle=86,  # INI
        store_latency_cycles=143,  # FIT
        load_latency_cycles=416,  # FIT
        copy_cycles=21.1,  # FIT
        misaligned_row_bytes=604,  # FIT
        uncached_row_bytes=200,  # FIT
        same_address_slowdown=1.65,  # FIT
        vector_start_cycles=24,  # PTO
        second_source_cycles=0,  # API
        bank_period_bytes=512,  # ARCH: 16 bank groups of 32 B
        scalar_ub_cycles=10.3,  # FIT
        transcendental_lanes=32,  # API
        reduce_repeat_cycles=7,  # API
        gather_bytes_per_cycle=20,  # API: 5 elements
        l0b_bytes_per_cycle=128,  # API
        l1_latency_cycles=57.1,  # FIT
        float32_depth_per_cycle=4,  # API
        hbm_turnaround=0.562,  # FIT
        hbm_row_bytes=16,  # FIT
        hit_latency_cycles=143,  # FIT
        mmad_latency_cycles=53.3,  # FIT
        requests_in_flight=54.5,  # FIT
        cross_core_cycles=1930,  # FIT
    ),
)

CHIPS = {known.name: known for known in (ASCEND950, ASCEND910B)}
"""The two chips on which the timing model is fitted."""


class _Bin(NamedTuple):
    """Parts that differ from the fitted chip of their architecture in these figures alone."""

    fitted: Chip
    prefix: str
    numbers: str
    cube_cores: int
    clock_ghz: float
    l2_mib: int
    hbm_share: float
    """Their bandwidth over the fitted chip's."""


# INI, where the bandwidth is `ddr_rate`. That is 32 for every 910B; MSOP has half as much for the 910B4
# as for the 910B4-1, and 1.65 GHz for both.
_BINS = (
    _Bin(ASCEND910B, "Ascend910B", "1", 24, 1.85, 192, 1),
    _Bin(ASCEND910B, "Ascend910B", "2 2C", 24, 1.8, 192, 1),
    _Bin(ASCEND910B, "Ascend910B", "3", 20, 1.8, 192, 1),
    _Bin(ASCEND910B, "Ascend910B", "4", 20, 1.65, 96, 1 / 2),
    _Bin(ASCEND910B, "Ascend910B", "4-1", 20, 1.65, 168, 1),
    _Bin(ASCEND910B, "Ascend910_", "9362 9363", 20, 1.5, 168, 1),
    _Bin(ASCEND910B, "Ascend910_", "9372", 20, 1.8, 192, 1),
    _Bin(ASCEND910B, "Ascend910_", "9381 9382", 24, 1.8, 192, 1),
    _Bin(ASCEND910B, "Ascend910_", "9391 9392", 24, 1.85, 192, 1),
    _Bin(ASCEND950, "Ascend950PR_", "9579", 28, 1.65, 128, 1),
    _Bin(ASCEND950, "Ascend950PR_", "957b 957bx 957c", 28, 1.65, 112, 27 / 31),
    _Bin(ASCEND950, "Ascend950PR_", "957d", 28, 1.65, 96, 23 / 31),
    _Bin(ASCEND950, "Ascend950PR_", "9589", 32, 1.65, 128, 1),
    _Bin(ASCEND950, "Ascend950PR_", "958b", 32, 1.65, 112, 27 / 31),
    _Bin(ASCEND950, "Ascend950PR_", "9599", 36, 1.8, 128, 1),
    _Bin(ASCEND950, "Ascend950DT_", "9571 9572", 28, 1.65, 128, 80 / 31),
    _Bin(ASCEND950, "Ascend950DT_", "9573 9574", 28, 1.65, 112, 70 / 31),
    _Bin(ASCEND950, "Ascend950DT_", "9575 9576", 28, 1.65, 128, 61 / 31),
    _Bin(ASCEND950, "Ascend950DT_", "9577 9578", 28, 1.65, 112, 54 / 31),
    _Bin(ASCEND950, "Ascend950DT_", "9581 9581x 9582 9582x", 32, 1.65, 128, 80 / 31),
    _Bin(ASCEND950, "Ascend950DT_", "9583 9584", 32, 1.65, 112, 70 / 31),
    _Bin(ASCEND950, "Ascend950DT_", "9585 9586", 32, 1.65, 128, 61 / 31),
    _Bin(ASCEND950, "Ascend950DT_", "9587 9588", 32, 1.65, 112, 54 / 31),
    _Bin(ASCEND950, "Ascend950DT_", "9591 9592 95A1 95A2", 36, 1.8, 128, 80 / 31),
    _Bin(ASCEND950, "Ascend950DT_", "9595 9596", 36, 1.8, 128, 61 / 31),
)


def _parts(each: _Bin) -> Iterator[Chip]:
    timing = each.fitted.timing
    for number in each.numbers.split():
        yield each.fitted.derive(
            name=each.prefix + number,
            cube_cores=each.cube_cores,
            vector_cores=2 * each.cube_cores,
            clock_ghz=each.clock_ghz,
            l2_bytes=each.l2_mib * MIB,
            timing=dataclasses.replace(timing, hbm_tb_per_s=round(timing.hbm_tb_per_s * each.hbm_share, 3)),
        )


PARTS = {part.name: part for each in _BINS for part in _parts(each)}
"""The real chips, under the names that `aclrtGetSocName` gives."""


def _key(name: str) -> str:
    """npu-smi leaves out "Ascend", and Huawei's tools disagree on the hyphen of the 910B4-1."""
    return name.strip().lower().replace("-", "_").removeprefix("ascend").lstrip()


_BY_KEY = {_key(name): known for name, known in {**CHIPS, **PARTS, "Ascend950PR": ASCEND950}.items()}


def find_chip(name: str) -> Chip | None:
    return _BY_KEY.get(_key(name))


def chip(target: str | Chip) -> Chip:
    """The chip of that name, such as "ascend950" or "Ascend910B3", in any letter case, or a `Chip` itself."""
    if isinstance(target, Chip):
        return target
    if not isinstance(target, str):
        raise ArgumentTypeError(f"a target is a name or a Chip, not {type(target).__name__}")
    if (known := find_chip(target)) is None:
        raise ArgumentError(f"unknown target {target!r}; the Ascend targets are {names_like(target)}")
    return known


def names_like(name: str) -> str:
    """For an error: the fitted chips, and the parts that may have been meant."""
    meant = [part for part in PARTS if _key(part).startswith(_key(name))]
    meant = meant or difflib.get_close_matches(name, PARTS)
    parts = ", ".join(meant[:8] or ["Ascend910B3", "Ascend950PR_9579"])
    return f"{', '.join(CHIPS)}, or a part under CANN's name for it, such as {parts}"
