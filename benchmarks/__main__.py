"""Time Tilewright against NumPy, PyTorch, Inductor and XLA."""

import argparse
import re
from importlib import import_module

from benchmarks import harness, tables
from benchmarks.chart import chart

# Each class is the list of rows of that name, in capitals, in its module.
CLASSES = {
    "broadcast": "copies",
    "permute": "copies",
    "overlap": "copies",
    "batched": "matmuls",
    "batched_16bit": "matmuls",
    "large": "matmuls",
    "fused": "fused",
    "awkward": "awkward",
    "programs": "programs",
    "indexed": "indexed",
    "models": "models",
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("classes", nargs="*", metavar="CLASS", help=f"of {', '.join(CLASSES)}; default all")
    parser.add_argument("--rows", default="", metavar="REGEX", help="only the rows whose names match")
    parser.add_argument("--peers", nargs="*", choices=harness.PEERS, default=harness.PEERS)
    parser.add_argument("--rounds", type=int, default=harness.ROUNDS)
    parser.add_argument("--write", action="store_true", help="put the tables in docs/performance.md")
    arguments = parser.parse_args()
    if unknown := set(arguments.classes).difference(CLASSES):
        parser.error(f"no such class: {', '.join(sorted(unknown))}")
    if arguments.write and (arguments.rows or set(arguments.peers) != set(harness.PEERS)):
        parser.error("--write publishes whole classes against every peer")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    harness.keep_freed_memory()
    import torch

    import tilewright as tw

    # NumPy and XLA size their pools from the affinity mask, so `taskset` is the way to use fewer cores.
    torch.set_num_threads(tw.get_num_threads())
    torch.set_grad_enabled(False)
    for name in arguments.classes or CLASSES:
        print(f"\n{name}\n\n{tables.HEADER}")
        results = []
        for row in getattr(import_module(f"benchmarks.{CLASSES[name]}"), name.upper()):
            if re.search(arguments.rows, row.name):
                results.append(harness.measure(row, tuple(arguments.peers), arguments.rounds))
                print(tables.line(results[-1]), flush=True)
        print(tables.summary(results))
        if arguments.write:
            tables.publish(
                name, "\n".join([tables.HEADER, *map(tables.line, results), tables.summary(results)])
            )
            tables.publish("hardware", tables.hardware())
            chart()


if __name__ == "__main__":
    main()
