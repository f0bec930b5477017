// Draws each plan's timeline; `_timeline` in __init__.py describes the data. All plans share one view.
"use strict";

const GUTTER_PX = 58, AXIS_PX = 20, PIPE_PX = 20, ALL_CORES_PX = 260, LEAST_VIEW_NS = 10;
const SKIPPED = 0;

const timelines = JSON.parse(document.getElementById("timelines").textContent);
const tip = document.getElementById("tip");
const band = document.getElementById("band");
const totalNs = Math.max(LEAST_VIEW_NS, ...timelines.map(timeline => timeline.ns));
let view = { from: 0, to: totalNs };
let pressed = null;  // where a drag began

const colour = name => getComputedStyle(document.documentElement).getPropertyValue("--" + name);

function duration(ns, digits = 4) {
  const [scale, unit] = [[1e9, "s"], [1e6, "ms"], [1e3, "µs"]].find(([scale]) => ns >= scale) ?? [1, "ns"];
  return `${Number((ns / scale).toPrecision(digits))} ${unit}`;
}

// The first of `count` items for which `isPast` holds, given that it holds for all later ones too.
function bisect(count, isPast) {
  let low = 0, high = count;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (isPast(middle)) high = middle; else low = middle + 1;
  }
  return low;
}

// The first instruction on a core's pipe that ends after `ns`, or null.
function spanAfter(timeline, core, pipe, ns) {
  const { blocks } = timeline.cores[core];
  const first = bisect(blocks.length, n => blocks[n][0] + timeline.tracks[blocks[n][1]].ns > ns);
  for (let n = first; n < blocks.length; n++) {
    const [start, track, block] = blocks[n];
    const spans = timeline.tracks[track].pipes[pipe] ?? [];
    const at = 3 * bisect(spans.length / 3, i => start + spans[3 * i + 1] > ns);
    if (at < spans.length) return { from: start + spans[at], to: start + spans[at + 1], kind: spans[at + 2], block };
  }
  return null;
}

// A canvas of lanes, each one pipe of one core. Drawing costs a search per pixel, not per instruction.
class Chart {
  constructor(canvas, timeline, layOut, choose) {
    Object.assign(this, { canvas, timeline, layOut, choose });
    canvas.addEventListener("pointerdown", event => this.press(event));
    canvas.addEventListener("pointermove", event => this.move(event));
    canvas.addEventListener("pointerup", event => this.release(event));
    canvas.addEventListener("pointercancel", () => { pressed = null; band.hidden = true; });
    canvas.addEventListener("pointerleave", () => { tip.hidden = true; });
    canvas.addEventListener("wheel", event => this.wheel(event), { passive: false });
  }

  get nsPerPx() { return (view.to - view.from) / Math.max(1, this.canvas.clientWidth - GUTTER_PX); }
  x(ns) { return GUTTER_PX + (ns - view.from) / this.nsPerPx; }
  ns(event) { return view.from + Math.max(0, event.offsetX - GUTTER_PX) * this.nsPerPx; }
  laneAt(event) { return this.lanes.findLast(lane => lane.y <= event.offsetY); }

  draw() {
    const { lanes, labels, height } = this.layOut();
    const { canvas } = this, context = canvas.getContext("2d");
    this.lanes = lanes;
    canvas.style.height = `${height}px`;
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = height * devicePixelRatio;
    context.scale(devicePixelRatio, devicePixelRatio);
    context.textBaseline = "middle";
    this.drawAxis(context, height);
    this.drawLaunches(context, height);
    for (const lane of lanes) this.drawLane(context, lane);
    context.clearRect(0, 0, GUTTER_PX, height);
    for (const { text, y, isStrong } of labels) {
      context.font = `${isStrong ? "bold " : ""}11px system-ui, sans-serif`;
      context.fillStyle = colour(isStrong ? "text" : "muted");
      context.fillText(text, 0, y);
    }
  }

  drawAxis(context, height) {
    const least = 90 * this.nsPerPx, power = 10 ** Math.floor(Math.log10(least));
    const step = power * [1, 2, 5, 10].find(factor => factor * power >= least);
    context.font = "11px system-ui, sans-serif";
    for (let tick = Math.ceil(view.from / step); tick * step <= view.to; tick++) {
      const x = Math.round(this.x(tick * step)), text = tick ? duration(tick * step, 10) : "0";
      context.fillStyle = colour("line");
      context.fillRect(x, 2, 1, height);
      context.fillStyle = colour("muted");
      if (x + 4 + context.measureText(text).width <= this.canvas.clientWidth) context.fillText(text, x + 4, 9);
    }
  }

  drawLaunches(context, height) {
    context.globalAlpha = 0.2;
    context.fillStyle = colour("Launch");
    for (const [from, to] of this.timeline.launches) {
      context.fillRect(this.x(from), AXIS_PX, (to - from) / this.nsPerPx, height);
    }
    context.globalAlpha = 1;
  }

  drawLane(context, { core, pipe, y, height }) {
    const { nsPerPx, timeline } = this, fill = colour(pipe), columns = this.canvas.clientWidth - GUTTER_PX;
    const after = ns => spanAfter(timeline, core, pipe, ns);
    for (let column = 0; column < columns;) {
      const span = after(view.from + (column + 0.5) * nsPerPx);
      if (!span || span.from >= view.to) return;
      const left = Math.max(column, Math.round((span.from - view.from) / nsPerPx));
      column = Math.min(columns, Math.max(left + 1, Math.round((span.to - view.from) / nsPerPx)));
      const width = column - left, [name] = timeline.kinds[span.kind];
      // Where instructions are narrower than a pixel, the strength of the colour shows how busy the pipe is.
      const duty = (span.to - span.from) / Math.min(nsPerPx, (after(span.to)?.from ?? Infinity) - span.from);
      context.globalAlpha = span.kind === SKIPPED ? 0.3 : duty < 1 ? 0.4 + 0.6 * duty : 1;
      context.fillStyle = fill;
      context.fillRect(GUTTER_PX + left, y, width > 4 ? width - 1 : width, height);
      context.globalAlpha = 1;
      if (height >= 14 && width > 20 && context.measureText(name).width + 8 < width) {
        context.fillStyle = span.kind === SKIPPED ? colour("text") : "#fff";
        context.fillText(name, GUTTER_PX + left + 4, y + height / 2);
      }
    }
  }

  press(event) {
    if (event.button !== 0) return;
    pressed = { clientX: event.clientX, ns: this.ns(event) };
    this.canvas.setPointerCapture(event.pointerId);
  }

  move(event) {
    if (pressed) {
      const { top, height } = this.canvas.getBoundingClientRect();
      const left = Math.min(pressed.clientX, event.clientX), width = Math.abs(pressed.clientX - event.clientX);
      band.style.cssText = `left: ${left}px; width: ${width}px; top: ${top}px; height: ${height}px`;
      band.hidden = false;
    }
    const text = pressed ? duration(Math.abs(this.ns(event) - pressed.ns)) : this.describe(event);
    tip.hidden = !text;
    tip.textContent = text;
    tip.style.left = `${Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 24)}px`;
    tip.style.top = `${Math.min(event.clientY + 16, innerHeight - tip.offsetHeight - 8)}px`;
  }

  describe(event) {
    const lane = this.laneAt(event), ns = this.ns(event);
    if (!lane || event.offsetX < GUTTER_PX) return "";
    if (this.timeline.launches.some(([from, to]) => from <= ns && ns < to)) return "Launch";
    const place = `${lane.pipe} of ${this.timeline.cores[lane.core].name}`;
    const span = spanAfter(this.timeline, lane.core, lane.pipe, ns - this.nsPerPx);
    if (!span || span.from > ns + this.nsPerPx) return place;
    const [name, source, bytes] = this.timeline.kinds[span.kind];
    return [
      name + (bytes ? `, ${bytes.toLocaleString("en")} B` : ""),
      `${duration(span.to - span.from)}, from ${duration(span.from, 6)}`,
      `${place}, block ${span.block}`,
      source,
    ].join("\n").trim();
  }

  release(event) {
    if (!pressed) return;
    const [from, to] = [pressed.ns, this.ns(event)].sort((a, b) => a - b), lane = this.laneAt(event);
    pressed = null;
    band.hidden = true;
    if (to - from > 4 * this.nsPerPx) setView(from, to); else if (lane) this.choose(lane.core);
    redraw();
  }

  wheel(event) {
    const { from, to } = view, isZoom = event.ctrlKey || event.metaKey;
    const shift = (event.shiftKey ? event.deltaX || event.deltaY : event.deltaX) * this.nsPerPx;
    if (!isZoom && !event.shiftKey && Math.abs(event.deltaY) >= Math.abs(event.deltaX)) return;
    event.preventDefault();
    const pivot = this.ns(event), factor = Math.exp(event.deltaY / 300);
    if (isZoom) setView(pivot - (pivot - from) * factor, pivot + (to - pivot) * factor);
    else setView(from + shift, to + shift);
  }
}

function setView(from, to) {
  const width = Math.min(totalNs, Math.max(LEAST_VIEW_NS, to - from));
  from = Math.max(0, Math.min(from, totalNs - width));
  view = { from, to: from + width };
  redraw();
}

// One chart of the chosen core, and one of all cores.
function chartsOf(section, timeline) {
  const { pipes, cores } = timeline;
  const number = core => cores[core].name.replace(/^vector core/, "core").replace(/ core/, "");
  let chosen = 0;

  function oneCore() {
    const lanes = pipes.map((pipe, n) => ({ core: chosen, pipe, y: AXIS_PX + n * PIPE_PX, height: PIPE_PX - 3 }));
    const labels = lanes.map(({ pipe, y, height }) => ({ text: pipe, y: y + height / 2 }));
    labels.push({ text: number(chosen), y: 9, isStrong: true });
    return { lanes, labels, height: AXIS_PX + pipes.length * PIPE_PX };
  }

  function allCores() {
    const lanePx = Math.max(1, Math.min(4, Math.floor(ALL_CORES_PX / cores.length / pipes.length)));
    const corePx = lanePx * pipes.length + 1, every = 2 ** Math.max(0, Math.ceil(Math.log2(20 / corePx)));
    const top = core => AXIS_PX + core * corePx;
    const lanes = cores.flatMap((_, core) => pipes.map((pipe, n) => ({ core, pipe, y: top(core) + n * lanePx, height: lanePx })));
    const labels = [...cores.keys()]
      .filter(core => core === chosen || (core % every === 0 && Math.abs(core - chosen) * corePx > 11))
      .map(core => ({ text: number(core), y: top(core) + corePx / 2, isStrong: core === chosen }));
    return { lanes, labels, height: top(cores.length) + 5 };
  }

  section.querySelector("button").addEventListener("click", () => setView(0, totalNs));
  section.hidden = cores.length === 0;
  return section.hidden ? [] : [
    new Chart(section.querySelector(".detail"), timeline, oneCore, () => {}),
    new Chart(section.querySelector(".cores"), timeline, allCores, core => { chosen = core; }),
  ];
}

const charts = [...document.querySelectorAll(".timeline")].flatMap((section, n) => chartsOf(section, timelines[n]));
let isDue = false;

function draw() {
  isDue = false;
  for (const chart of charts) chart.draw();
  for (const button of document.querySelectorAll(".timeline button")) button.disabled = view.to - view.from >= totalNs;
}

function redraw() {
  if (!isDue) requestAnimationFrame(draw);
  isDue = true;
}

addEventListener("resize", redraw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
draw();
