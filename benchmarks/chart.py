"""The README's chart, drawn from the tables in docs/performance.md: `python -m benchmarks.chart`."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean
from xml.etree import ElementTree

DOCS = Path(__file__).parent.parent / "docs"

TITLES = {
    "broadcast": "Broadcasts",
    "permute": "Permutes and slices",
    "overlap": "Overlapping writes",
    "batched": "Batched matmul",
    "batched_16bit": "Batched matmul, 16-bit",
    "large": "Large matmul",
    "one_row": "One row on weights",
    "narrow": "Narrow matmul",
    "attention": "Attention",
    "fused": "Fused norms",
    "awkward": "Awkward layouts",
    "programs": "NumPy programs",
    "indexed": "Indexing in PyTorch",
    "models": "Whole models",
}

_COLUMN = "Over fastest peer"
_WIDTH, _LEFT, _RIGHT, _TOP, _ROW = 760, 180, 670, 62, 34
# An image cannot know the colour of its page, so each of these stands out from both white and near-black.
_GREY, _BLUE, _ORANGE = "#737c88", "#2f81e0", "#d9661f"


def chart(page: Path = DOCS / "performance.md", image: Path = DOCS / "images" / "cpu.svg") -> Path:
    """Draw a dot for each workload's speed over its fastest peer's, and a bar at each class's mean."""
    classes = read_speedups(page.read_text(encoding="utf-8"))
    if not classes:
        raise LookupError(f"{page} has no results between its markers: run python -m benchmarks --write")
    svg = _draw(classes)
    ElementTree.indent(svg)
    image.parent.mkdir(exist_ok=True)
    image.write_text(ElementTree.tostring(svg, "unicode") + "\n", encoding="utf-8")
    return image


def read_speedups(markdown: str) -> dict[str, list[float]]:
    """By class, in the page's order."""
    blocks = re.findall(r"(?s)<!-- (\w+) -->(.*?)<!-- /\1 -->", markdown)
    return {name: speedups for name, table in blocks if (speedups := list(_speedups(table)))}


def _speedups(table: str) -> Iterator[float]:
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.strip().splitlines()]
    if rows and _COLUMN in rows[0]:
        column = rows[0].index(_COLUMN) - len(rows[0])  # from the right, since a name may hold a bar
        yield from (float(row[column]) for row in rows if row and row[0].startswith("`") and row[column])


def _draw(classes: dict[str, list[float]]) -> ElementTree.Element:
    octaves = [math.log2(speedup) for speedups in classes.values() for speedup in speedups]
    low, high = min(-1, math.floor(min(octaves))), max(1, math.ceil(max(octaves)))
    bottom = _TOP + _ROW * len(classes)
    svg = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg", role="img", fill=_GREY)
    svg.set("width", str(_WIDTH))
    svg.set("viewBox", f"0 0 {_WIDTH} {bottom + 28}")
    svg.set("font-family", "system-ui, -apple-system, 'Segoe UI', Helvetica, Arial, sans-serif")
    svg.set("font-size", "14")

    def add(tag: str, text: str | None = None, **attributes: object) -> None:
        spelt = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
        ElementTree.SubElement(svg, tag, spelt).text = text

    def x(speedup: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (math.log2(speedup) - low) / (high - low), 1)

    heading = "Speed over the fastest peer"
    add("title", heading)
    add("text", heading, x=0, y=18, font_size=16, font_weight=600)
    add(
        "text", "A dot is a workload, orange if slower. A bar is the geometric mean.", x=0, y=39, font_size=13
    )
    add("text", "mean", x=_WIDTH - 4, y=_TOP - 4, font_size=13, text_anchor="end")
    for tick in (2.0**octave for octave in range(low, high + 1)):
        add(
            "line", x1=x(tick), x2=x(tick), y1=_TOP, y2=bottom, stroke=_GREY, opacity=1 if tick == 1 else 0.25
        )
        add("text", f"{tick:g}x", x=x(tick), y=bottom + 19, font_size=13, text_anchor="middle")
    for row, (name, speedups) in enumerate(classes.items()):
        y, mean = _TOP + _ROW * row + _ROW // 2, geometric_mean(speedups)
        add("text", TITLES.get(name, name), x=0, y=y + 5)
        for rank, speedup in enumerate(sorted(speedups)):
            colour, lift = _BLUE if speedup >= 1 else _ORANGE, (0, -6, 6)[rank % 3]  # so that close dots show
            add("circle", cx=x(speedup), cy=y + lift, r=4, fill=colour, opacity=0.75)
        add("line", x1=x(mean), x2=x(mean), y1=y - 13, y2=y + 13, stroke=_GREY, stroke_width=3)
        add(
            "text",
            f"{mean:.{2 if mean < 10 else 1}f}x",
            x=_WIDTH - 4,
            y=y + 5,
            font_weight=600,
            text_anchor="end",
        )
    return svg


if __name__ == "__main__":
    print(chart())
