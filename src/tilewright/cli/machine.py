"""`tilewright targets` and `tilewright cache`: what there is to run on, and what is kept on this machine."""

import dataclasses
from enum import StrEnum
from typing import Annotated, Any

import typer

import tilewright as tw
from tilewright.ascend.chips import CHIPS, Core
from tilewright.cli import options, units
from tilewright.cli.terminal import show, show_json, table
from tilewright.cpu.host import cache_sizes
from tilewright.cpu.isa import host_isa, runnable_isas
from tilewright.runtime import disk_cache


def targets(as_json: options.Json = False) -> None:
    """List the targets: this host's vectors, threads and caches, and each Ascend chip."""
    isa, caches = host_isa(), cache_sizes()
    host: dict[str, Any] = {
        "processor": runnable_isas()[0].cpu,
        "isa": isa.name,
        "runnable_isas": [each.name for each in runnable_isas()],
        "vector_bytes": isa.vector_bytes,
        "threads": tw.get_num_threads(),
        **caches._asdict(),
    }
    if as_json:
        show_json({"version": 1, "cpu": host} | {name: dataclasses.asdict(c) for name, c in CHIPS.items()})
        return
    cpu = table("This host", "", "cpu")
    cpu.add_row("Processor", host["processor"])
    cpu.add_row("Vectors", f"{isa.name}, {isa.registers} registers of {8 * isa.vector_bytes} bits")
    cpu.add_row("Can run", ", ".join(host["runnable_isas"]))
    cpu.add_row("Threads", str(host["threads"]))
    cpu.add_row("L1, L2, L3", ", ".join(map(units.size, caches)))
    show(cpu)
    chips = CHIPS.values()
    ascend = table("Ascend, on the simulator", "", *(f">{name}" for name in CHIPS))
    for core in (Core.VECTOR, Core.CUBE):
        ascend.add_row(f"{core.capitalize()} cores", *(str(chip.cores(core)) for chip in chips))
        for memory in core.memories:
            ascend.add_row(f"  {memory}", *(units.size(chip.capacity_bytes(memory)) for chip in chips))
    ascend.add_row("L2", *(units.size(chip.l2_bytes) for chip in chips))
    ascend.add_row("Clock", *(f"{chip.clock_ghz} GHz" for chip in chips))
    ascend.add_row("HBM, as modelled", *(f"{chip.timing.hbm_tb_per_s} TB/s" for chip in chips))
    show(ascend)


class Action(StrEnum):
    SHOW = "show"
    CLEAR = "clear"


def cache(action: Annotated[Action, typer.Argument()] = Action.SHOW, as_json: options.Json = False) -> None:
    """Show or clear the compiled kernels on disk. TILEWRIGHT_CACHE_DIR moves them."""
    folder, entries = disk_cache.folder(), disk_cache.entries()
    count, size_bytes = len(entries), sum(entry.size_bytes for entry in entries)
    if action is Action.CLEAR:
        for entry in entries:
            entry.path.unlink(missing_ok=True)
    if as_json:
        facts = {"kernels": count, "bytes": size_bytes, "max_bytes": disk_cache.MAX_BYTES}
        show_json({"version": 1, "folder": str(folder), **facts, "cleared": action is Action.CLEAR})
        return
    held = f"{units.count(count, 'kernel')}, {units.size(size_bytes)}"
    if action is Action.CLEAR:
        print(f"{folder}: removed {held}")
    else:
        print(f"{folder}: {held} of at most {units.size(disk_cache.MAX_BYTES)}")
