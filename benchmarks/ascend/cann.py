"""Modelled times, against the measured times of CANN's own operators.

python -m benchmarks.ascend.cann [--only REGEX] [--cases] [--precision exact|fast]

TILEWRIGHT_CASES names a folder with `cann_bench.jsonl`, a case a line, and `cann_bench.py`, whose
`formula(case)` is the case as a NumPy function; that needs SciPy. The LayerNorm table reads
`operator-profiles.csv`, from that folder or from `../ascend` beside it.
"""

import argparse
import csv
import json
import os
import re
import runpy
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import tilewright as tw
from benchmarks.ascend.fusion import TARGETS, meets_target

PARTS = {"ascend950": "ascend950", "ascend910b": "Ascend910B2"}
"""What CANN's times were measured on."""
MOST_RATIO = 1.3


class Result(NamedTuple):
    case: dict
    target: str
    time_us: float
    kernels: int

    @property
    def ratio(self) -> float:
        return self.time_us / self.case["cann_us"][self.target]

    @property
    def over_roofline(self) -> float:
        return self.time_us / self.case["bound_us"][self.target]

    @property
    def is_of_floats(self) -> bool:
        """Whether the vector cores alone take floats to floats."""
        has_floats = all("float" in each[1] for each in self.case["inputs"] if each)
        return has_floats and not re.search("quant|arg_max|mha|gqa", self.case["op"])

    def __str__(self) -> str:
        figures = f"{self.time_us:8.1f} us {self.ratio:5.2f} x CANN {self.kernels} kernels"
        return f"{self.case['id']:30} {self.target:10} {figures} {self.case['inputs'][0]}"


def modelled(folder: Path, only: str, **options: str) -> Iterator[Result]:
    """Each case on each chip for which CANN has a time."""
    formula = runpy.run_path(str(folder / "cann_bench.py"))["formula"]
    cases = map(json.loads, (folder / "cann_bench.jsonl").read_text().splitlines())
    for case in (case for case in cases if re.search(only, case["id"])):
        inputs = [each and tw.spec(tuple(each[0]), each[1]) for each in case["inputs"]]
        for target in filter(case["cann_us"].__contains__, TARGETS):
            plan = tw.plan(tw.fuse(formula(case)), *inputs, target=PARTS[target], **options)
            yield Result(case, target, plan.profile().time_us, len(plan.kernels))


def operator_table(results: Sequence[Result]) -> Iterator[str]:
    """A geometric mean that misses its target is in bold."""
    columns = "cases | Mean | Worst | Floats"
    yield f"| Operator | 950: {columns} | 910B: {columns} |\n|---|" + "---:|" * 8
    for op in [*dict.fromkeys(result.case["op"] for result in results), None]:
        cells = [op or "All operators"]
        for target in TARGETS:
            own = [x for x in results if x.target == target and op in (None, x.case["op"])]
            mean, of_floats = (
                _marked(_mean_over_operators(each), MOST_RATIO if op else 1) if each else ""
                for each in (own, [x for x in own if x.is_of_floats])
            )
            cells += [str(len(own)), mean, f"{max(x.ratio for x in own):.2f}" if own else "", of_floats]
        yield f"| {' | '.join(cells)} |"
    under = [f"{x.case['id']} ({x.target}, {x.over_roofline:.2f})" for x in results if x.over_roofline < 1]
    yield f"\nUnder the roofline: {', '.join(under) or 'none'}."


def _mean_over_operators(results: Sequence[Result]) -> float:
    return statistics.geometric_mean(
        statistics.geometric_mean(x.ratio for x in results if x.case["op"] == op)
        for op in {result.case["op"] for result in results}
    )


def _marked(ratio: float, most: float) -> str:
    return f"{ratio:.2f}" if ratio <= most else f"**{ratio:.2f}**"


def layer_norm_table(profiles: Path) -> Iterator[str]:
    """A speed that misses the design's target is in bold."""
    yield "| Shape | Chip | Modelled µs | CANN µs | Speed |\n|---|---|---:|---:|---:|"
    for row in csv.DictReader(profiles.read_text().splitlines()):
        if not row["operator"].startswith("LayerNorm"):
            continue
        shapes, dtypes = json.loads(row["input_shapes"]), row["input_dtypes"].strip("[]").split(",")
        inputs = [tw.spec(tuple(shape), dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
        chip = f"Ascend{row['chip']}"
        # CANN's operator stores the mean and the reciprocal deviation too.
        time_us = tw.plan(tw.layer_norm, *inputs, return_stats=True, target=chip).profile().time_us
        cann_us = float(row["median_us"])
        speed = f"{cann_us / time_us:.0%}"
        speed = speed if meets_target(time_us, cann_us) else f"**{speed}**"
        yield f"| {inputs[0]} | {row['chip']} | {time_us:.1f} | {cann_us:.1f} | {speed} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", default="", metavar="REGEX", help="of case ids, or layer_norm")
    parser.add_argument("--cases", action="store_true", help="print a line for each case")
    parser.add_argument("--precision", choices=("exact", "fast"))
    arguments = parser.parse_args()
    folder = Path(os.environ.get("TILEWRIGHT_CASES", ""))
    if not (folder / "cann_bench.jsonl").is_file():
        parser.error("TILEWRIGHT_CASES must name a folder that holds cann_bench.jsonl")
    options = {"precision": arguments.precision} if arguments.precision else {}
    results = []
    for result in modelled(folder, arguments.only, **options):
        results.append(result)
        if arguments.cases:
            print(result, flush=True)
    print(*operator_table(results), sep="\n")
    profiles = [place / "operator-profiles.csv" for place in (folder, folder.parent / "ascend")]
    if re.search(arguments.only, "layer_norm") and (found := next(filter(Path.is_file, profiles), None)):
        print("", *layer_norm_table(found), sep="\n")


if __name__ == "__main__":
    main()
