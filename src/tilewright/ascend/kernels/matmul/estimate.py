"""A closed-form guess at a tiling's time. It ranks thousands of them, so that few need a profile."""

from __future__ import annotations

from tilewright.ascend.chips import SUB_BLOCKS, Memory
from tilewright.ascend.ir.expr import Const
from tilewright.ascend.ir.instruction import Access, Cost, Ref
from tilewright.ascend.ir.tensors import Storage
from tilewright.ascend.kernels.matmul.product import Operand
from tilewright.ascend.kernels.matmul.tiling import Tiling
from tilewright.ascend.language.isa.cube_dma import MAX_PITCH
from tilewright.ascend.language.isa.dma import gm_cost
from tilewright.ascend.language.isa.fractals import FRACTAL_ROWS
from tilewright.ascend.language.isa.mmad import ORDERED_FROM_FRACTALS, mmad_cycles
from tilewright.ascend.language.isa.reduce import LANES
from tilewright.ascend.model.timing.memory import with_latency
from tilewright.ascend.model.timing.survey import SURELY_KEPT
from tilewright.ir.dtypes import UINT8
from tilewright.ir.integers import ceil_div

_SOMEWHERE_IN_GM = Ref(Storage("operand", Memory.GM, UINT8, Const(0)), UINT8, 0, 0, 0)
_ISSUE_CYCLES_PER_STEP = 40
_ISSUE_CYCLES_PER_BATCH = 20
"""The kernel's scalar work for one visit to L0, and for each batch in it."""
_HANDOVER_CYCLES = 300
_TRAFFIC_WEIGHT = 0.05
"""Loads that hide behind other work still count a little, so that the frugal one of two tilings wins."""


def estimate_us(tiling: Tiling) -> float:
    """The busiest of the loads, the cube and the stores, plus the other two's parts at the start and end."""
    product, timing, slots = tiling.product, tiling.chip.timing, tiling.slots
    l1, l0 = tiling.l1, tiling.l0
    items = ceil_div(tiling.items, tiling.blocks)
    rounds = items * ceil_div(product.k, l1.k)
    steps = ceil_div(product.k, l0.k)
    tiles = items * tiling.l0_steps // steps

    # Two slots let two turns overlap, latencies and all; one slot lets none.
    step = _step_cycles(tiling)
    tile = step * steps
    stored = _transfer(tiling, product.out, l0.batches, min(l0.m, product.m), min(l0.n, product.n))
    store = max(with_latency(stored, timing, 0).cycles, _bus_cycles(tiling, stored, from_hbm=0))
    store = max(store, _map_cycles(tiling, 0, min(l0.m, product.m)))
    round_trip = tile + timing.mmad_latency_cycles + store + timing.store_latency_cycles
    work = tiles * max(tile, store, round_trip / slots.sums)

    first_load = loading = stalls = 0.0
    for side, run in enumerate(tiling.runs):
        loads = ceil_div(rounds, run) + (rounds % run > 0 and run % rounds > 0 and run < tiling.items)
        cycles = _load_cycles(tiling, side, loads)
        first_load, loading = first_load + cycles, loading + loads * cycles
        if slots[side] == 1:
            stalls += (loads - 1) * (cycles + timing.load_latency_cycles)
    last_round = work / rounds
    cycles = max(
        loading + last_round,
        first_load + work + stalls,
        (loading + work + rounds * timing.load_latency_cycles) / 2,
    )
    cycles += min(step, store) + _TRAFFIC_WEIGHT * (loading + rounds * timing.copy_cycles)
    launch_us = tiling.blocks * (timing.core_launch_us + timing.block_launch_us)
    return launch_us + cycles * 1e-3 / tiling.chip.clock_ghz


def _step_cycles(tiling: Tiling) -> float:
    """One `l0` tile's loads and products, in the steady state."""
    product, timing, l0, slots = tiling.product, tiling.chip.timing, tiling.l0, tiling.slots
    loads = tiling.factor_bytes(0, l0) / timing.l0a_bytes_per_cycle
    loads += tiling.factor_bytes(1, l0) / timing.l0b_bytes_per_cycle
    cube = l0.batches * mmad_cycles(
        tiling.chip, product.dtype, l0.m, l0.n, min(l0.k, product.k), hf32=product.hf32
    )
    round_trip = loads + timing.l1_latency_cycles + cube + timing.mmad_latency_cycles
    if l0.k < product.k and l0.m * l0.n < ORDERED_FROM_FRACTALS * FRACTAL_ROWS**2:
        cube += timing.mmad_latency_cycles
    issue = _ISSUE_CYCLES_PER_STEP + _ISSUE_CYCLES_PER_BATCH * l0.batches
    return max(loads, cube, issue, round_trip / min(slots.a_l0, slots.b_l0))


def _load_cycles(tiling: Tiling, side: int, loads: int) -> float:
    """One of the `loads` loads of a factor that each core makes."""
    product, l1 = tiling.product, tiling.l1
    factor = product.factors[side]
    rows, columns = min(l1[1 + side], factor.extent), min(l1.k, product.k)
    if factor.transposed:
        rows, columns = columns, rows
    matrices = tiling.matrices(side, l1)
    cost = _transfer(tiling, factor, matrices, rows, columns)
    copies = matrices * rows if factor.pitch > MAX_PITCH else 1
    fetched_bytes = factor.size * factor.dtype.itemsize * _fetches(tiling, side)
    from_hbm = min(1, fetched_bytes / (cost.moved_bytes * loads * tiling.blocks))
    port_cycles = with_latency(cost, tiling.chip.timing, from_hbm).cycles
    if made_cycles := _map_cycles(tiling, 1 + side, rows):
        port_cycles = max(port_cycles / SUB_BLOCKS, made_cycles)
    return max(port_cycles, copies * tiling.chip.timing.copy_cycles, _bus_cycles(tiling, cost, from_hbm))


def _map_cycles(tiling: Tiling, operand: int, rows: int) -> float:
    """What the vector cores take for so many rows of a tile of the result, of a or of b."""
    if not (formula := tiling.product.maps and tiling.product.maps.formulas[operand]):
        return 0
    registers = ceil_div(rows, SUB_BLOCKS) * ceil_div(tiling.widths[operand], LANES)
    return _HANDOVER_CYCLES + registers * formula.cycles_per_register(tiling.chip)


def _fetches(tiling: Tiling, side: int) -> float:
    """How often a factor comes from HBM, given what must stay in L2 between two uses of it."""
    product, (down, across) = tiling.product, tiling.counts[-2:]
    factor, panel = product.factors[side], tiling.panel or across
    matrix_bytes = factor.extent * product.k * product.itemsize
    if tiling.consecutive:  # each core is at its own place
        held_bytes, rounds = (
            min(factor.size * product.itemsize, matrix_bytes * tiling.blocks),
            (across, down)[side],
        )
    elif side:
        held_bytes, rounds = matrix_bytes * panel // across, ceil_div(down * panel, max(panel, tiling.blocks))
    else:
        held_bytes, rounds = matrix_bytes, ceil_div(across, panel)
    return 1 if held_bytes <= SURELY_KEPT * tiling.chip.l2_bytes or tiling.runs[side] > 1 else rounds


def _transfer(tiling: Tiling, operand: Operand, matrices: int, rows: int, columns: int) -> Cost:
    itemsize = operand.dtype.itemsize
    dims = ((matrices, operand.batch_strides[tiling.group_axis] * itemsize), (rows, operand.pitch * itemsize))
    is_write = operand is tiling.product.out
    return gm_cost(tiling.chip, Access(_SOMEWHERE_IN_GM, is_write, columns * itemsize, dims), "")


def _bus_cycles(tiling: Tiling, cost: Cost, from_hbm: float) -> float:
    """A transfer's time on one core's share of the bandwidth, if so much of it misses L2."""
    timing = tiling.chip.timing
    ns_per_byte = 1e-3 * ((1 - from_hbm) / timing.l2_tb_per_s + from_hbm / timing.hbm_tb_per_s)
    return cost.bus_bytes * tiling.blocks * ns_per_byte * tiling.chip.clock_ghz
