// A plan's column: which kernel, core and instruction are chosen, and the keys that change them.
// The chosen kernel is in the address, as #plan0-3, so that it can be linked to and gone back from.

// The text of a statement, which may run on over the next lines.
function statementFrom(line) {
  const text = line?.textContent.trim() ?? "";
  return !line || text.endsWith(";") ? text : `${text} ${statementFrom(line.nextElementSibling)}`.replace("( ", "(");
}

class Plan {
  constructor(article, timeline, view) {
    Object.assign(this, { article, view });
    this.kernels = timeline.kernels.map((kernel, number) => ({ ...kernel, number }));
    this.allCores = timeline.cores.map(core => new Core(timeline, core))
      .sort((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }));
    this.charts = [new CoreChart(this.find(".detail"), this), new AllCoresChart(this.find(".cores"), this)];
    this.find(".charts").addEventListener("keydown", event => this.press(event));
    this.find("select").addEventListener("change", ({ target }) => this.chooseCore(this.cores[target.selectedIndex]));
    this.find("button").addEventListener("click", () => this.resetZoom());
    this.find(".status code").addEventListener("click", () => this.goToSource());
    // There may be hundreds of links to tab past.
    for (const link of article.querySelectorAll(".kernels a")) link.addEventListener("click", () => this.find(".charts").focus());
    this.chooseKernel(null);
  }

  find(selector) { return this.article.querySelector(selector); }
  kernelAt(ns) { return this.kernels.find(({ from, to }) => from <= ns && ns < to); }
  address(kernel) { return `#${this.article.id}-${kernel?.number ?? "all"}`; }
  visit(kernel) { location.hash = this.address(kernel); }
  resetZoom() { this.view.show(this.kernel?.from ?? 0, this.kernel?.to ?? Infinity); }

  // Null stands for the whole plan, which opens on the core that finishes its longest kernel.
  chooseKernel(kernel) {
    const longest = this.kernels.reduce((a, b) => (b.to - b.running > a.to - a.running ? b : a));
    this.kernel = kernel;
    this.cores = this.allCores.filter(core => kernel?.cores.includes(core.name) ?? true);
    this.find("select").replaceChildren(...this.cores.map(core => new Option(core.name)));
    for (const link of this.article.querySelectorAll(".kernels a")) {
      link.setAttribute("aria-current", link.hash === this.address(kernel));
    }
    this.chooseCore(this.cores.find(core => core.name === (kernel ?? longest).lastToFinish));
  }

  chooseCore(core) {
    if (!core) return;
    this.core = core;
    this.find("select").value = core.name;
    this.chooseInstruction(null);
  }

  // The sections below the timeline are those of the chosen instruction's kernel, or else of the chosen one.
  chooseInstruction(instruction) {
    this.instruction = instruction;
    const shown = `${instruction?.kernel ?? this.kernel?.number ?? (this.kernels.length > 1 ? "all" : 0)}`;
    for (const section of this.article.querySelectorAll("[data-kernels]")) {
      section.hidden = !section.dataset.kernels.split(" ").includes(shown);
    }
    this.sourceLine?.classList.remove("chosen");
    this.sourceLine = instruction?.line ? this.find("section:not([hidden]) .source").children[instruction.line - 1] : null;
    this.sourceLine?.classList.add("chosen");
    this.find(".status span").textContent = instruction ? describe(instruction).join(" · ") : "No instruction is chosen.";
    this.find(".status code").textContent = statementFrom(this.sourceLine);
    this.view.onChange();
  }

  goToSource() {
    this.sourceLine?.parentElement.focus();
    this.sourceLine?.scrollIntoView({ block: "center", inline: "start" });
  }

  stepInstruction(direction) {
    const { view, instruction } = this;
    const place = instruction ?? { from: direction > 0 ? view.from : view.to };
    const next = this.core.neighbour(place, direction);
    if (!next) return;
    this.chooseInstruction(next);
    view.reveal(next);
  }

  stepKernel(direction) {
    const next = this.kernel ? this.kernels[this.kernel.number + direction] : this.kernels.at(direction > 0 ? 0 : -1);
    this.visit(next);
  }

  press(event) {
    const { view, instruction, cores, core } = this;
    const isInView = instruction && view.from <= instruction.from && instruction.from <= view.to;
    const pivot = isInView ? instruction.from : view.from + view.width / 2;
    const action = {
      "+": () => view.zoom(1 / 2, pivot),
      "=": () => view.zoom(1 / 2, pivot),
      "-": () => view.zoom(2, pivot),
      "0": () => this.resetZoom(),
      ArrowLeft: () => view.pan(-view.width / 4),
      ArrowRight: () => view.pan(view.width / 4),
      ArrowUp: () => this.chooseCore(cores[cores.indexOf(core) - 1]),
      ArrowDown: () => this.chooseCore(cores[cores.indexOf(core) + 1]),
      n: () => this.stepInstruction(1),
      p: () => this.stepInstruction(-1),
      "]": () => this.stepKernel(1),
      "[": () => this.stepKernel(-1),
      Enter: () => this.goToSource(),
      Escape: () => this.chooseInstruction(null),
    }[event.key];
    // Some keyboards need AltGr, which reads as Ctrl and Alt together, for a bracket.
    const isShortcut = (event.ctrlKey || event.metaKey || event.altKey) && !event.getModifierState("AltGraph");
    if (!action || isShortcut) return;
    event.preventDefault();
    action();
  }
}

const timelines = JSON.parse(document.getElementById("timelines").textContent);
const view = new View(Math.max(LEAST_VIEW_NS, ...timelines.map(timeline => timeline.ns)), redraw);
const pointer = new Pointer();
let isDue = false;
const plans = [...document.querySelectorAll("article")]
  .flatMap((article, n) => (timelines[n].kernels.length ? [new Plan(article, timelines[n], view)] : []));
const charts = plans.flatMap(plan => plan.charts);

function draw() {
  isDue = false;
  for (const chart of charts) chart.draw();
  pointer.refresh();
}

function redraw() {
  if (!isDue) requestAnimationFrame(draw);
  isDue = true;
}

function followAddress() {
  for (const plan of plans) {
    const kernel = [null, ...plan.kernels].find(kernel => plan.address(kernel) === (location.hash || plan.address(null)));
    if (kernel === undefined) continue;
    plan.chooseKernel(kernel);
    plan.resetZoom();
  }
}

for (const chart of charts) pointer.watch(chart);
addEventListener("hashchange", followAddress);
addEventListener("resize", redraw);
addEventListener("scroll", () => pointer.refresh());
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
followAddress();
draw();
