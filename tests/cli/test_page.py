"""The profile page in Chromium, by mouse and by keyboard."""

import json
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright
from support import tool

TRANSPOSE = "contiguous 2048x2048:fp16:T"


@pytest.fixture(scope="module")
def browser():
    path = tool("chromium", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def report(cli, browser):
    """Opens the page of a call. No script on it may fail."""
    page, errors = browser.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))

    def open_page(call, width=1200):
        cli(f"profile {call} --html page.html")
        page.set_viewport_size({"width": width, "height": 1400})
        page.goto(Path("page.html").absolute().as_uri())
        return page

    yield open_page
    page.close()
    assert not errors


def settled(page):
    page.evaluate("new Promise(requestAnimationFrame)")
    return page


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)
    return settled(page)


def shown_ns(page):
    return page.evaluate("[view.from, view.to]")


def picture(page):
    return settled(page).locator(".detail").first.evaluate("canvas => canvas.toDataURL()")


def place_of(page, pipe, index):
    """Where the middle of one of the chosen core's bars is on the screen."""
    script = """([pipe, index]) => {
      const [chart] = charts, { left, top } = chart.canvas.getBoundingClientRect();
      const row = chart.rows.find(row => row.lane.pipe === pipe), bar = row.lane.instructionFrom(index, 1);
      return [left + chart.x((bar.from + bar.to) / 2), top + row.y + row.height / 2];
    }"""
    return settled(page).evaluate(script, [pipe, index])


@pytest.mark.parametrize(("call", "drawn"), [("2^14x2^14:T --compare ascend910b", 4), ("0x8", 0)])
def test_it_is_drawn(report, call, drawn):
    # MTE3's colour, as the bytes of a pixel. Its lane is drawn after the others.
    has_stores = """canvas => new Uint32Array(
      canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data.buffer
    ).includes(0xff2c74e8)"""
    canvases = report(f"contiguous {call}").locator("canvas").all()
    assert [canvas.evaluate(has_stores) for canvas in canvases] == [True] * drawn


def test_keys_zoom_and_pan(report):
    page = press(report(TRANSPOSE), "Tab", "Tab", "Tab")
    expect(page.locator(".charts")).to_be_focused()
    (_, total), whole = shown_ns(page), picture(page)
    assert shown_ns(press(page, "+")) == pytest.approx([total / 4, 3 * total / 4])
    assert picture(page) != whole
    assert shown_ns(press(page, "ArrowRight")) == pytest.approx([3 * total / 8, 7 * total / 8])
    assert shown_ns(press(page, *["ArrowLeft"] * 9)) == pytest.approx([0, total / 2])
    assert picture(press(page, "-")) == whole
    assert picture(press(page, *"+++0")) == whole


def test_keys_step_through_every_instruction_in_order(report, cli):
    call = "softmax 1x64 -t ascend910b"
    cli(f"profile {call} --trace trace.json")
    events = [event for event in json.loads(Path("trace.json").read_text())["traceEvents"] if "dur" in event]
    page = report(call)
    page.focus(".charts")
    seen = [press(page, "n").inner_text(".status") for _ in events]
    assert sorted(re.match(r"\w+", text)[0] for text in seen) == sorted(event["name"] for event in events)
    starts = [re.search(r"from ([\d.]+) (µs|ns)", text).groups() for text in seen]
    starts_us = [float(start) / (1e3 if unit == "ns" else 1) for start, unit in starts]
    assert starts_us == pytest.approx(sorted(event["ts"] for event in events), abs=1e-3)
    assert press(page, "n").inner_text(".status") == seen[-1]
    assert [press(page, "p").inner_text(".status") for _ in events[1:]] == seen[-2::-1]
    line = press(page, "Enter").locator(".source .chosen")
    expect(line).to_be_in_viewport()
    expect(line).to_contain_text(re.match(r"\w+", seen[0])[0])


def test_any_core_can_be_chosen(report):
    page = report(TRANSPOSE)
    chosen = page.get_by_label("Core", exact=False).first
    chosen.select_option("vector 37")
    page.focus(".charts")
    assert "of vector 38," in press(page, "ArrowDown", "n").inner_text(".status")
    press(page, "ArrowUp", "ArrowUp")
    expect(chosen).to_have_value("vector 36")
    box = page.locator(".cores").bounding_box()
    names = []
    for y in range(20, int(box["height"]) - 5, 5):
        page.mouse.click(box["x"] + 30, box["y"] + y)
        names.append(chosen.input_value())
        assert page.inner_text("#tip").endswith(names[-1])
    assert list(dict.fromkeys(names)) == chosen.locator("option").all_inner_texts()


def test_the_mouse_zooms_and_picks_an_instruction(report):
    page = report(TRANSPOSE)
    (x, y), (_, total) = place_of(page, "MTE2", 0), shown_ns(page)
    page.mouse.move(x - 50, y)
    page.mouse.down()
    page.mouse.move(x + 50, y)
    page.mouse.up()
    start, stop = shown_ns(page)
    assert 0 < start < stop < start + total / 8
    page.mouse.click(*place_of(page, "MTE2", 0))
    expect(page.locator(".status code")).to_contain_text("DataCopy")
    page.get_by_text("Reset zoom").click()
    assert shown_ns(page) == [0, total]


def test_the_tooltip_follows_a_pan(report):
    page = report(TRANSPOSE)
    page.focus(".charts")
    x, y = place_of(press(page, "+"), "V", 0)
    page.mouse.move(x, y)
    tips = [page.inner_text("#tip")]
    page.mouse.wheel(300, 0)
    expect(page.locator("#tip")).not_to_have_text(tips[0])
    tips.append(press(page, *["ArrowLeft"] * 4).inner_text("#tip"))
    page.mouse.move(x, y + 1)
    assert tips[0] != tips[1] == page.inner_text("#tip")


def test_each_kernel_has_its_own_view(report, cli, layers):
    (profile,) = json.loads(cli(f"profile {layers(512)} --json").stdout)["profiles"]
    times_ns = [1e3 * kernel["time_us"] for kernel in profile["kernels"]]
    page = report(layers(512))
    expect(page.locator("h2")).to_have_text(f"{len(times_ns)} kernels on ascend910b")
    links = page.locator(".kernels th a").all()
    numbers = [int(link.inner_text().split()[0]) for link in links]
    assert numbers == sorted(range(len(times_ns)), key=lambda number: -times_ns[number])
    for number, link in zip(numbers, links, strict=True):
        link.click()
        expect(page.locator("h3:visible").nth(2)).to_have_text(f"Busy time of kernel {number}")
        assert shown_ns(page) == pytest.approx([sum(times_ns[:number]), sum(times_ns[: number + 1])])
        for name, value in profile["plan"]["kernels"][number]["tiling"].items():
            expect(page.locator(".values:visible")).to_contain_text(f"{name}={value}")
        expect(page.locator(".source:visible")).to_have_count(1)
        assert f"of kernel {number}" in press(page, "n").inner_text(".status")  # so its core is not idle
    page.get_by_text("Whole plan").click()
    expect(page.locator(".source:visible")).to_have_count(0)
    press(page, "]")
    expect(page.locator(".kernels [aria-current=true]")).to_have_text(re.compile("^0 "))
    page.go_back()
    expect(page.locator(".kernels [aria-current=true]")).to_have_text("Whole plan")


def test_a_narrow_page_cuts_nothing(report, layers):
    page = report(f"{layers(512)} --compare ascend950", width=400)
    page.locator(".kernels th a").first.click()
    overflowing = """all => all.filter(each => each.checkVisibility() && !each.closest("pre, .map"))
      .filter(each => each.getBoundingClientRect().right > 400 || each.scrollWidth > each.clientWidth + 1)
      .map(each => each.outerHTML.slice(0, 80))"""
    assert settled(page).locator("body *").evaluate_all(overflowing) == []
