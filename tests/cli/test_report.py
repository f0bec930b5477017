"""What `profile --html` writes. test_page.py uses it in a browser."""

import html
import json
import re
from pathlib import Path

import pytest

import tilewright as tw


def page_of(cli, line):
    cli(f"profile {line} --html page.html")
    return Path("page.html").read_text(encoding="utf-8")


def timelines(page):
    return json.loads(re.search(r'<script id="timelines"[^>]*>(.*?)</script>', page, re.DOTALL)[1])


def test_the_timeline_holds_every_instruction_of_every_core(cli):
    page = page_of(cli, "contiguous 4096x4096:fp16:T --compare linear --exact")
    transposed = tw.spec((4096, 4096), "float16", (2, 8192))
    for timeline, template in zip(timelines(page), ("transpose", "linear"), strict=True):
        profile = tw.plan(tw.contiguous, transposed, target="ascend950", template=template).profile(
            exact=True
        )
        blocks = [
            (start, timeline["tracks"][n]) for core in timeline["cores"] for start, n, _ in core["blocks"]
        ]
        assert len(timeline["cores"]) == 64
        assert max(start + track["ns"] for start, track in blocks) == pytest.approx(
            profile.time_us * 1e3, abs=1
        )
        for pipe in ("V", "MTE2", "MTE3"):
            roles = [timeline["kinds"][kind][0] for _, track in blocks for kind in track["pipes"][pipe][2::3]]
            assert roles.count("instruction") == profile.pipe_instructions[pipe]
        stores = [kind for _, track in blocks for kind in track["pipes"]["MTE3"][2::3]]
        assert sum(timeline["kinds"][kind][3] for kind in stores) == transposed.nbytes
    assert len(page) < 250_000
    assert not re.search(r"""(src|href)=["'](?!data:|#)|url\(|@import""", page)


def test_the_users_text_stays_text(cli):
    Path("f.py").write_text("def f(x):\n    return x.T\nf.__name__ = '</script><img src=x>{{ 7 * 7 }}'")
    page = page_of(cli, "f.py:f 64x64")
    assert "<img" not in page
    assert "&lt;img src=x&gt;{{ 7 * 7 }}" in page


@pytest.mark.parametrize("call", ["softmax 1x2^20", "matmul 512x512 512x512 -t ascend910b"])
def test_the_bars_add_up_to_the_busy_times(cli, call):
    (timeline,) = timelines(page_of(cli, f"{call} --exact"))
    (profile,) = json.loads(cli(f"profile {call} --exact --json").stdout)["profiles"]
    for pipe in profile["pipes"].keys() - {"S"}:
        flats = [track["pipes"].get(pipe, []) for track in timeline["tracks"]]
        drawn_ns = [sum(flat[1::3]) - sum(flat[0::3]) for flat in flats]
        longest_ns = max(sum(drawn_ns[n] for _, n, _ in core["blocks"]) for core in timeline["cores"])
        assert longest_ns == pytest.approx(1e3 * profile["pipes"][pipe], rel=0.01)


@pytest.mark.parametrize("target", ["ascend950", "ascend910b"])
@pytest.mark.parametrize(
    "call", ["layer_norm 64x1000 1000 1000", "matmul 4x64x96 96x80 80", "contiguous 100x300:fp16:T"]
)
def test_each_instruction_points_at_its_line_of_ascend_c(cli, call, target):
    page = page_of(cli, f"{call} -t {target}")
    (timeline,) = timelines(page)
    (listing,) = re.findall(r'<pre class="source".*?</pre>', page, re.DOTALL)
    lines = html.unescape(re.sub("<.*?>", "", listing)).splitlines()
    instructions = [(name, line) for role, name, line, _ in timeline["kinds"] if role == "instruction"]
    assert len(instructions) >= 3
    for name, line in instructions:
        assert name.removesuffix("Repeat") in lines[line - 1]  # the 910B calls that one WholeReduceSum
    assert ".py:" not in page


def test_the_summary_says_what_is_extrapolated_or_unmeasured(cli):
    def summary(call):
        return re.search(r'<section class="summary">.*?</section>', page_of(cli, call), re.DOTALL)[0]

    assert "Extrapolated" in summary("contiguous 2^32")
    assert "Extrapolated" not in summary("contiguous 8x8")
    assert "No run was measured" in summary("contiguous 8x8 -t Ascend910B4")


def test_an_empty_plan_has_no_empty_headings(cli):
    page = page_of(cli, "contiguous 0x8")
    assert "nothing to launch" in page
    assert "<h3" not in page
