// The mouse on the charts: a drag or the wheel changes the view, and a tooltip tells what lies under it.

class Pointer {
  tip = document.getElementById("tip");
  band = document.getElementById("band");
  chart = null;    // that it is over
  pressed = null;  // where a drag began

  watch(chart) {
    const on = (type, handle) => chart.canvas.addEventListener(type, event => {
      Object.assign(this, { chart, clientX: event.clientX, clientY: event.clientY });
      handle(event);
      this.refresh();
    }, { passive: false });
    on("pointerdown", event => this.press(event));
    on("pointermove", () => {});
    on("pointerup", () => this.release());
    on("wheel", event => this.wheel(event));
    for (const type of ["pointerleave", "pointercancel"]) on(type, () => { this.chart = this.pressed = null; });
  }

  get point() {
    const { left, top } = this.chart.canvas.getBoundingClientRect();
    return { x: this.clientX - left, y: this.clientY - top };
  }

  get ns() { return this.chart.ns(this.point.x); }

  press(event) {
    if (event.button !== 0) return;
    this.pressed = { clientX: this.clientX, ns: this.ns };
    this.chart.canvas.setPointerCapture(event.pointerId);
  }

  release() {
    if (!this.pressed) return;
    const { chart } = this, [from, to] = [this.pressed.ns, this.ns].sort((a, b) => a - b);
    this.pressed = null;
    if (to - from > 4 * chart.nsPerPx) chart.view.show(from, to); else chart.click(this.point);
  }

  wheel(event) {
    const { view, nsPerPx } = this.chart, { deltaX, deltaY } = event;
    if (event.ctrlKey || event.metaKey) view.zoom(Math.exp(deltaY / 300), this.ns);
    else if (event.shiftKey || Math.abs(deltaX) > Math.abs(deltaY)) view.pan((deltaX || deltaY) * nsPerPx);
    else return;  // the page scrolls
    event.preventDefault();
  }

  // Also called when the chart has moved under a pointer that has not.
  refresh() {
    const { tip, band, pressed, clientX, clientY } = this;
    band.hidden = !pressed;
    if (pressed) {
      const { top, height } = this.chart.canvas.getBoundingClientRect();
      const left = Math.min(pressed.clientX, clientX), width = Math.abs(pressed.clientX - clientX);
      band.style.cssText = `left: ${left}px; width: ${width}px; top: ${top}px; height: ${height}px`;
    }
    tip.textContent = pressed ? duration(Math.abs(this.ns - pressed.ns)) : this.chart ? this.describe() : "";
    tip.hidden = !tip.textContent;
    tip.style.left = `${Math.max(0, Math.min(clientX + 12, innerWidth - tip.offsetWidth - 24))}px`;
    tip.style.top = `${Math.min(clientY + 16, innerHeight - tip.offsetHeight - 8)}px`;
  }

  describe() {
    const { chart, point, ns } = this;
    if (point.y < AXIS_PX || point.y >= chart.height) return "";
    const bar = chart.barAt(point), lane = chart.rowAt(point.y)?.lane, kernel = chart.plan.kernelAt(ns);
    if (bar) return describe(bar).join("\n");
    if (!lane) return kernel ? `Kernel ${kernel.number}: ${kernel.template}\n${duration(kernel.to - kernel.from)}` : "";
    const isLaunch = point.x >= GUTTER_PX && ns < kernel?.running;
    return `${isLaunch ? `Launch of kernel ${kernel.number}\n` : ""}${lane.pipe} of ${lane.core.name}`;
  }
}
