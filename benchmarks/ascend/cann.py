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
from collections import defaultdict
from collections.abc import Callable, Iterator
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


def model(case: dict, function: Callable, target: str, **options: str) -> Result:
    inputs = [each and tw.spec(tuple(each[0]), each[1]) for each in case["inputs"]]
    plan = tw.plan(tw.fuse(function), *inputs, target=PARTS[target], **options)
    return Result(case, target, plan.profile().time_us, len(plan.kernels))


def operator_table(folder: Path, only: str, *, lists_cases: bool, **options: str) -> Iterator[str]:
    """A geometric mean that misses its target is in bold."""
    formula = runpy.run_path(str(folder / "cann_bench.py"))["formula"]
    cases = map(json.loads, (folder / "cann_bench.jsonl").read_text().splitlines())
    results: defaultdict[str, list[Result]] = defaultdict(list)
    refused: defaultdict[str, int] = defaultdict(int)
    for case in cases:
        if not re.search(only, case["id"]):
            continue
        for target in filter(case["cann_us"].__contains__, TARGETS):
            try:
                result = model(case, formula(case), target, **options)
            except (tw.UnsupportedError, tw.TraceError):
                refused[case["op"]] += 1
                continue
            results[case["op"]].append(result)
            if lists_cases:
                figures = f"{result.time_us:8.1f} us {result.ratio:5.2f} x CANN {result.kernels} kernels"
                yield f"{case['id']:30} {target:10} {figures} {case['inputs'][0]}"
    yield "| Operator | 950: cases | Mean | Worst | 910B: cases | Mean | Worst |\n|---|" + "---:|" * 6
    means: defaultdict[str, list[float]] = defaultdict(list)
    for op, each in results.items():
        cells = [op]
        for target in TARGETS:
            if not (ratios := [result.ratio for result in each if result.target == target]):
                cells += ["0", "", ""]
                continue
            means[target].append(mean := statistics.geometric_mean(ratios))
            cells += [str(len(ratios)), _marked(mean, MOST_RATIO), f"{max(ratios):.2f}"]
        yield f"| {' | '.join(cells)} |"
    overall = (_marked(statistics.geometric_mean(means[t]), 1) if means[t] else "" for t in TARGETS)
    yield f"| All operators | {' | '.join(f'| {mean} |' for mean in overall)} |"
    everything = [result for each in results.values() for result in each]
    under = [f"{r.case['id']} ({r.target}, {r.over_roofline:.2f})" for r in everything if r.over_roofline < 1]
    yield f"\nUnder the roofline: {', '.join(under) or 'none'}."
    yield f"Refused: {', '.join(f'{count} of {op}' for op, count in refused.items()) or 'none'}."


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
    for line in operator_table(folder, arguments.only, lists_cases=arguments.cases, **options):
        print(line, flush=True)
    profiles = [place / "operator-profiles.csv" for place in (folder, folder.parent / "ascend")]
    if re.search(arguments.only, "layer_norm") and (found := next(filter(Path.is_file, profiles), None)):
        print("", *layer_norm_table(found), sep="\n")


if __name__ == "__main__":
    main()
