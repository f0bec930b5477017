"""Results as Markdown, and their place in the docs."""

import platform
import re
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path
from statistics import geometric_mean

from benchmarks.harness import OURS, PEERS, Result

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"


def header(peers: Sequence[str] = PEERS) -> str:
    columns = (OURS, *peers, "Over fastest peer", "Of limit")
    return f"| Workload | {' | '.join(columns)} |\n|---|{'---:|' * len(columns)}"


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    amount, unit = (seconds * 1e6, "µs") if seconds < 0.9995e-3 else (seconds * 1e3, "ms")
    return f"{amount:.3g} {unit}" if amount < 999 else f"{amount:.0f} {unit}"


def line(result: Result, peers: Sequence[str] = PEERS) -> str:
    times = (_duration(result.seconds.get(name)) for name in (OURS, *peers))
    speedup = "" if result.speedup is None else f"{result.speedup:.2f}"
    share = "" if result.share_of_limit is None else f"{result.share_of_limit:.0%} {result.limit_name}"
    return "| " + " | ".join((f"`{result.row}`", *times, speedup, share)) + " |"


def summary(results: Sequence[Result], peers: Sequence[str] = PEERS) -> str:
    """The last two lines of a table."""
    speedups = [result.speedup for result in results if result.speedup is not None]
    shares = [result.share_of_limit for result in results if result.share_of_limit is not None]
    return "\n".join(
        f"| **{label}** |{' |' * (1 + len(peers))} {f'{pick(speedups):.2f}' if speedups else ''} "
        f"| {f'{pick(shares):.0%}' if shares else ''} |"
        for label, pick in (("Geometric mean", geometric_mean), ("Worst row", min))
    )


def hardware() -> str:
    from tilewright import __version__
    from tilewright.cpu.backend import backend  # not sooner: a first call is timed with its imports

    machine = backend().machine
    packages = ", ".join(f"{name} {version(name)}" for name in ("numpy", "torch", "jax", "llvmlite"))
    return (
        f"{machine.threads} threads of a `{machine.isa.cpu}` processor with {machine.isa.name}, "
        f"{machine.caches.l2_bytes >> 10} KiB of L2 a core and {machine.caches.l3_bytes >> 20} MiB of L3; "
        f"Tilewright {__version__}, Python {platform.python_version()}, {packages}."
    )


def publish(name: str, text: str) -> None:
    """Replace what stands between the page's two markers of this name."""
    start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    page, count = re.subn(f"(?s){start}.*?{end}", lambda _: f"{start}\n{text}\n{end}", PAGE.read_text())
    if not count:
        raise LookupError(f"{PAGE} has no {start} marker")
    PAGE.write_text(page)


def show(name: str, lines: Iterable[str], *, is_published: bool) -> None:
    """Print a table as its rows are measured, and put it on the page if that is wanted."""
    print(f"\n{name}\n")
    table = []
    for row in lines:
        print(row, flush=True)
        table.append(row)
    if is_published:
        publish(name, "\n".join([*table, "", hardware()]))
