"""Time Tilewright against its peers."""

import argparse
import re
from importlib import import_module

from benchmarks import harness, tables
from benchmarks.chart import chart

# Each class is the list of rows of that name, in capitals, in its module, which may name its own `PEERS`.
CLASSES = {
    "broadcast": "copies",
    "permute": "copies",
    "overlap": "copies",
    "batched": "matmuls",
    "batched_16bit": "matmuls",
    "large": "matmuls",
    "one_row": "one_row",
    "narrow": "narrow",
    "attention": "attention",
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
    parser.add_argument("--peers", nargs="*", metavar="NAME", help="only these of a class's peers")
    parser.add_argument("--rounds", type=int, default=harness.ROUNDS)
    parser.add_argument("--write", action="store_true", help="put the tables in docs/performance.md")
    arguments = parser.parse_args()
    if unknown := set(arguments.classes).difference(CLASSES):
        parser.error(f"no such class: {', '.join(sorted(unknown))}")
    if arguments.write and (arguments.rows or arguments.peers is not None):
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
        module = import_module(f"benchmarks.{CLASSES[name]}")
        peers = getattr(module, "PEERS", harness.PEERS)
        chosen = tuple(x for x in peers if arguments.peers is None or x in arguments.peers)
        lines, results = [tables.header(peers)], []
        print(f"\n{name}\n\n{lines[0]}")
        for row in getattr(module, name.upper()):
            if re.search(arguments.rows, row.name):
                results.append(harness.measure(row, chosen, arguments.rounds))
                lines.append(tables.line(results[-1], peers))
                print(lines[-1], flush=True)
        lines.append(tables.summary(results, peers))
        print(lines[-1])
        if arguments.write:
            tables.publish(name, "\n".join([*lines, "", tables.hardware()]))
            chart()


if __name__ == "__main__":
    main()
