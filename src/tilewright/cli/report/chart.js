// Draws lanes on a canvas, against the one stretch of time that all the charts on the page show.

const GUTTER_PX = 68, AXIS_PX = 20, PIPE_PX = 20, LABEL_PX = 13, ALL_CORES_PX = 460, LEAST_VIEW_NS = 10;
const FONT = "11px system-ui, sans-serif";

const colour = name => getComputedStyle(document.documentElement).getPropertyValue("--" + name);

class View {
  constructor(totalNs, onChange) {
    Object.assign(this, { totalNs, onChange, from: 0, to: totalNs });
  }

  get width() { return this.to - this.from; }

  show(from, to) {
    const width = Math.min(this.totalNs, Math.max(LEAST_VIEW_NS, to - from));
    this.from = Math.max(0, Math.min(from, this.totalNs - width));
    this.to = this.from + width;
    this.onChange();
  }

  pan(ns) { this.show(this.from + ns, this.to + ns); }

  zoom(factor, pivot) {
    factor = Math.max(factor, LEAST_VIEW_NS / this.width);
    this.show(pivot - (pivot - this.from) * factor, pivot + (this.to - pivot) * factor);
  }

  reveal({ from, to }) {
    if (from < this.from || to > this.to) this.pan(from - this.from - Math.max(0, this.width - (to - from)) / 2);
  }
}

// A subclass lays out `rows` of { lane, y, height } and the `labels` beside them. Drawing costs a search for
// each pixel, not for each instruction.
class Chart {
  constructor(canvas, plan) {
    Object.assign(this, { canvas, plan, view: plan.view, context: canvas.getContext("2d") });
  }

  get nsPerPx() { return this.view.width / Math.max(1, this.canvas.clientWidth - GUTTER_PX); }
  x(ns) { return GUTTER_PX + (ns - this.view.from) / this.nsPerPx; }
  ns(x) { return this.view.from + Math.max(0, x - GUTTER_PX) * this.nsPerPx; }
  rowAt(y) { return this.rows.findLast(row => row.y <= y); }

  barAt({ x, y }) {
    const lane = x >= GUTTER_PX && this.rowAt(y)?.lane, ns = this.ns(x);
    if (!lane) return null;
    for (const slackNs of [0, this.nsPerPx]) {  // a bar may be narrower than a pixel
      const bar = lane.after(ns - slackNs);
      if (bar?.from <= ns + slackNs) return bar;
    }
    return null;
  }

  draw() {
    const { canvas, context } = this;
    Object.assign(this, this.layOut());
    canvas.style.height = `${this.height}px`;
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = this.height * devicePixelRatio;
    context.scale(devicePixelRatio, devicePixelRatio);
    context.textBaseline = "middle";
    context.font = FONT;
    this.drawAxis();
    for (const { from, running } of this.plan.kernels) this.fill("Launch", 0.2, from, running, AXIS_PX, this.height);
    for (const row of this.rows) this.drawLane(row);
    this.decorate();
    context.clearRect(0, 0, GUTTER_PX, this.height);
    for (const { text, y, isStrong } of this.labels) {
      context.font = isStrong ? `bold ${FONT}` : FONT;
      context.fillStyle = colour(isStrong ? "text" : "muted");
      context.fillText(text, 0, y);
    }
  }

  // The pixels of a stretch of time, cut off near the edges: a canvas loses precision far beyond them.
  extent(from, to) {
    const [left, right] = [from, to].map(ns => Math.max(0, Math.min(this.x(ns), this.canvas.clientWidth + 4)));
    return [left, right - left];
  }

  fill(name, alpha, from, to, y, height) {
    const { context } = this, [left, width] = this.extent(from, to);
    context.globalAlpha = alpha;
    context.fillStyle = colour(name);
    context.fillRect(left, y, width, height);
    context.globalAlpha = 1;
  }

  // The first of `texts` that fits, if any does.
  write(texts, style, left, right, y) {
    const text = texts.find(text => left + this.context.measureText(text).width + 8 <= right);
    this.context.fillStyle = style;
    if (text) this.context.fillText(text, left + 4, y);
  }

  drawAxis() {
    const least = 90 * this.nsPerPx, power = 10 ** Math.floor(Math.log10(least));
    const step = power * [1, 2, 5, 10].find(factor => factor * power >= least);
    for (let tick = Math.ceil(this.view.from / step); tick * step <= this.view.to; tick++) {
      const x = Math.round(this.x(tick * step));
      this.context.fillStyle = colour("line");
      this.context.fillRect(x, 2, 1, this.height);
      this.write([tick ? duration(tick * step, 10) : "0"], colour("muted"), x, this.canvas.clientWidth, 9);
    }
  }

  drawLane({ lane, y, height }) {
    const { context, nsPerPx, view } = this, solid = colour(lane.pipe), columns = this.canvas.clientWidth - GUTTER_PX;
    for (let column = 0; column < columns;) {
      const bar = lane.after(view.from + (column + 0.5) * nsPerPx);
      if (!bar || bar.from >= view.to) return;
      const left = Math.max(column, Math.round((bar.from - view.from) / nsPerPx));
      column = Math.min(columns, Math.max(left + 1, Math.round((bar.to - view.from) / nsPerPx)));
      const width = column - left, isInstruction = bar.role === "instruction";
      // Where bars are narrower than a pixel, the strength of the colour shows how busy the pipe is.
      const duty = (bar.to - bar.from) / Math.min(nsPerPx, (lane.at(bar.index + 1)?.from ?? Infinity) - bar.from);
      context.globalAlpha = !isInstruction ? 0.35 : duty < 1 ? 0.4 + 0.6 * duty : 1;
      context.fillStyle = bar.role === "extrapolated" ? this.hatching(solid) : solid;
      context.fillRect(GUTTER_PX + left, y, isInstruction && width > 4 ? width - 1 : width, height);
      context.globalAlpha = 1;
      if (height >= 14 && width > 20 && bar.role !== "latency") {
        this.write([bar.name], isInstruction ? "#fff" : colour("text"), GUTTER_PX + left, GUTTER_PX + column, y + height / 2);
      }
    }
  }

  hatching(style) {
    const tile = new OffscreenCanvas(6, 6), context = tile.getContext("2d");
    context.fillStyle = style;
    for (let y = 0; y < 6; y++) for (const x of [-y, 6 - y]) context.fillRect(x, y, 4, 1);
    return this.context.createPattern(tile, "repeat");
  }
}

// The chosen core's pipes, under the names of the kernels if there are several.
class CoreChart extends Chart {
  layOut() {
    const { core, kernels } = this.plan, top = AXIS_PX + (kernels.length > 1 ? PIPE_PX : 0);
    const rows = core.lanes.map((lane, n) => ({ lane, y: top + n * PIPE_PX, height: PIPE_PX - 3 }));
    const labels = rows.map(({ lane, y, height }) => ({ text: lane.pipe, y: y + height / 2 }));
    labels.push({ text: core.name, y: 9, isStrong: true });
    if (kernels.length > 1) labels.push({ text: "kernel", y: AXIS_PX + 8 });
    // As high as any core needs, so that the page stays still while the core changes.
    return { rows, labels, height: top + Math.max(...this.plan.cores.map(core => core.lanes.length)) * PIPE_PX };
  }

  decorate() {
    const { kernels, instruction } = this.plan, { context } = this;
    for (const kernel of kernels.length > 1 ? kernels : []) {
      const { number, template, from, to } = kernel, isChosen = kernel === this.plan.kernel;
      const [left, width] = this.extent(from, to), name = `${number} ${template}`;
      const gapNs = Math.min(2 * this.nsPerPx, (to - from) / 4);
      this.fill(isChosen ? "text" : "line", 1, from, to - gapNs, AXIS_PX, PIPE_PX - 3);
      this.write([name, `${number}`], colour(isChosen ? "card" : "text"), Math.max(GUTTER_PX, left), left + width, AXIS_PX + 9);
    }
    const row = this.rows.find(row => row.lane === instruction?.lane);
    if (!row) return;
    const [left, width] = this.extent(instruction.from, instruction.to);
    context.lineWidth = 2;
    context.strokeStyle = colour("text");
    context.strokeRect(left - 1, row.y - 1, width + 1, row.height + 2);
  }

  click(point) {
    const bar = this.barAt(point), kernel = this.plan.kernelAt(this.ns(point.x));
    if (this.rowAt(point.y)) this.plan.chooseInstruction(bar && bar.lane.instructionFrom(bar.index, -1));
    else if (kernel) this.plan.visit(kernel);
  }
}

// Every core that the chosen kernel, or the whole plan, runs on.
class AllCoresChart extends Chart {
  layOut() {
    const { cores } = this.plan, lanes = cores.reduce((sum, core) => sum + core.lanes.length, 0);
    const lanePx = Math.max(1, Math.min(4, Math.floor((ALL_CORES_PX - cores.length) / lanes)));
    const rows = [], labels = [];
    let y = AXIS_PX;
    for (const core of cores) {
      const height = core.lanes.length * lanePx;
      rows.push(...core.lanes.map((lane, n) => ({ lane, y: y + n * lanePx, height: lanePx })));
      labels.push({ text: core.name, y: y + height / 2, isStrong: core === this.plan.core });
      y += height + 1;
    }
    const chosen = labels.find(label => label.isStrong), corePx = (y - AXIS_PX) / cores.length;
    const every = 2 ** Math.max(0, Math.ceil(Math.log2(LABEL_PX / corePx)));
    const isShown = (label, n) => label === chosen || (n % every === 0 && Math.abs(label.y - chosen.y) >= LABEL_PX);
    return { rows, labels: labels.filter(isShown), height: y + 5 };
  }

  decorate() {
    const rows = this.rows.filter(row => row.lane.core === this.plan.core);
    if (rows.length) this.fill("text", 0.15, this.view.from, this.view.to, rows[0].y - 1, rows.length * rows[0].height + 2);
  }

  click({ y }) {
    if (this.rowAt(y)) this.plan.chooseCore(this.rowAt(y).lane.core);
  }
}
