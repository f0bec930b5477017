"""`profile --html`."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import tilewright as tw

BROWSER = shutil.which("chromium") or shutil.which("google-chrome")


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
            assert (
                sum(len(track["pipes"][pipe]) for _, track in blocks) == 3 * profile.pipe_instructions[pipe]
            )
        stores = [kind for _, track in blocks for kind in track["pipes"]["MTE3"][2::3]]
        assert sum(timeline["kinds"][kind][2] for kind in stores) == transposed.nbytes
    assert len(page) < 200_000
    assert not re.search(r"""(src|href)=["'](?!data:)|url\(|@import""", page)


def test_the_users_text_stays_text(cli):
    Path("f.py").write_text("def f(x):\n    return x.T\nf.__name__ = '</script><img src=x>{{ 7 * 7 }}'")
    page = page_of(cli, "f.py:f 64x64")
    assert "<img" not in page
    assert "&lt;img src=x&gt;{{ 7 * 7 }}" in page


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium")
@pytest.mark.parametrize(("line", "drawn"), [("2^14x2^14:T --compare ascend910b", 4), ("0x8", 0)])
def test_a_browser_draws_it(cli, tmp_path, line, drawn):
    # Counts the canvases that have a pixel in the colour of MTE3, whose lane is drawn after the others.
    probe = """<script>
    const hasStores = canvas => new Uint32Array(
      canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data.buffer
    ).includes(0xff2c74e8);
    document.title = `drawn ${charts.filter(chart => hasStores(chart.canvas)).length}`;
    </script>"""
    Path("page.html").write_text(page_of(cli, f"contiguous {line}") + probe, encoding="utf-8")
    flags = "headless disable-gpu disable-quic no-first-run disable-sync disable-component-update dump-dom"
    flags += " disable-background-networking" + " no-sandbox" * (os.geteuid() == 0)
    command = [BROWSER, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'browser'}"]
    done = subprocess.run([*command, (tmp_path / "page.html").as_uri()], capture_output=True, timeout=120)
    assert f"<title>drawn {drawn}</title>".encode() in done.stdout
