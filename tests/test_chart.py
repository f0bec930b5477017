from xml.etree import ElementTree

import pytest

from benchmarks import tables
from benchmarks.__main__ import CLASSES
from benchmarks.chart import TITLES, chart, read_speedups
from benchmarks.harness import OURS, Result


def published(name, *speedups):
    results = [Result("a | b", {OURS: 1.0, "XLA": speedup}, None, None) for speedup in speedups]
    results.append(Result("without a peer", {OURS: 1.0}, "copy", 0.5))
    table = "\n".join([tables.header(), *map(tables.line, results), tables.summary(results)])
    return f"<!-- {name} -->\n{table}\n<!-- /{name} -->\n"


def test_the_chart_shows_every_row_of_the_tables(tmp_path):
    page = (
        "<!-- hardware -->\n2 threads\n<!-- /hardware -->"
        + published("fused", 0.5, 8)
        + published("large", 1)
    )
    assert read_speedups(page) == {"fused": [0.5, 8], "large": [1]}
    (tmp_path / "page.md").write_text(page, encoding="utf-8")
    svg = ElementTree.parse(chart(tmp_path / "page.md", tmp_path / "cpu.svg"))
    half, eight, one = (float(dot.get("cx")) for dot in svg.findall("{*}circle"))
    assert eight - one == pytest.approx(3 * (one - half))
    assert {"Fused norms", "2.00x"} <= {text.text for text in svg.findall("{*}text")}


def test_a_page_without_results_is_refused(tmp_path):
    (tmp_path / "page.md").write_text("<!-- fused -->\n<!-- /fused -->")
    with pytest.raises(LookupError, match="no results"):
        chart(tmp_path / "page.md", tmp_path / "cpu.svg")


def test_every_class_has_a_title():
    assert TITLES.keys() >= CLASSES.keys()
