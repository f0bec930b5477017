"""`tilewright check-device`: our kernels on a real NPU, against NumPy, the simulator and the model."""

import json
import platform
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

import tilewright as tw
from tilewright._progress import progress
from tilewright.ascend.device.bisheng import find_compiler
from tilewright.ascend.device.npu import Npu, torch_npu
from tilewright.cli import units
from tilewright.cli.device import trials
from tilewright.cli.device.corpus import cases
from tilewright.cli.device.probes import probes
from tilewright.cli.terminal import FAILED, show, table
from tilewright.ir.errors import ArgumentError

_FULL_SCALE = 400


def check_device(
    output: Annotated[Path, typer.Option("--output", "-o", help="The report.")] = Path("check-device.json"),
    device: Annotated[int, typer.Option(min=0, help="The NPU's number.")] = 0,
    target: Annotated[
        str | None, typer.Option("--target", "-t", help="A chip to plan for.", show_default="its own")
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Small sizes, whose times say little.")] = False,
) -> None:
    """Run every template and instruction on an NPU, and write one file to attach to a bug report."""
    runtime, compiler = torch_npu(), find_compiler()
    torch = sys.modules["torch"]
    if device >= (count := runtime.npu.device_count()):
        raise ArgumentError(f"there is no NPU {device}: torch_npu finds {count}. Does npu-smi info list it?")
    npu = Npu(torch.device("npu", device))
    chip = npu.chip_for(target)
    rows: list[dict[str, Any]] = []
    report = {
        "version": 1,
        "tilewright": tw.__version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "torch": str(torch.__version__),
        "torch_npu": str(runtime.__version__),
        "compiler": compiler._asdict(),
        "device": npu.name,
        "target": chip.name,
        "cases": rows,
    }

    def attempt(name: str, trial: Callable[[], dict[str, Any]]) -> None:
        rows.append({"name": name, "verdict": "unfinished"})
        output.write_text(json.dumps(report, indent=2))  # a kernel may hang, or take the process with it
        try:
            with progress(f"Building and running {name}"), npu.made_current():
                rows[-1] |= trial()
        except (tw.Error, RuntimeError) as error:  # torch_npu reports the device's faults as the latter
            rows[-1] |= {"verdict": "error", "error": str(error)}

    for launch in probes(chip):
        attempt(f"calls: {launch.program.name}", partial(trials.of_probe, launch, npu))
    for case in cases(1 if quick else _FULL_SCALE):
        attempt(case.name, partial(trials.of_case, case, chip, npu))
    output.write_text(json.dumps(report, indent=2))
    _show(rows, f"{npu.name}, planned as {chip}")
    failures = sum(row["verdict"] != "right" for row in rows)
    print(f"{output}: {len(rows) - failures} of {len(rows)} cases are right")
    if failures:
        raise typer.Exit(FAILED)


def _show(rows: list[dict[str, Any]], title: str) -> None:
    results = table(title, "Case", "Template", "Values", ">Measured", ">Modelled", ">Host")
    for row in rows:
        times = (
            units.duration(row[x]) if x in row else "" for x in ("measured_us", "modelled_us", "host_us")
        )
        results.add_row(row["name"], ", ".join(row.get("templates", ())), row["verdict"], *times)
    show(results)
    for error in dict.fromkeys(row["error"] for row in rows if "error" in row):
        print(f"error: {error}", file=sys.stderr)
