// A plan's timeline, as cores with a lane for each pipe. timeline.py describes the data.

// The first of `count` items for which `isPast` holds, given that it holds for all later ones too.
function bisect(count, isPast) {
  let low = 0, high = count;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (isPast(middle)) high = middle; else low = middle + 1;
  }
  return low;
}

// The bars of one pipe of one core, numbered in time order. They are made on demand: there may be millions.
class Lane {
  constructor(timeline, core, pipe, blocks) {
    Object.assign(this, { core, pipe, kinds: timeline.kinds, length: 0, runs: [] });
    for (const [start, track, block] of blocks) {
      const { kernel, pipes: { [pipe]: flat } } = timeline.tracks[track];
      if (!flat) continue;
      this.runs.push({ start, flat, block, kernel, first: this.length });
      this.length += flat.length / 3;
    }
  }

  at(index) {
    if (index < 0 || index >= this.length) return null;
    const { start, flat, block, kernel, first } = this.runs[bisect(this.runs.length, n => this.runs[n].first > index) - 1];
    const at = 3 * (index - first), [role, name, line, bytes] = this.kinds[flat[at + 2]];
    return { lane: this, index, from: start + flat[at], to: start + flat[at + 1], role, name, line, bytes, block, kernel };
  }

  // The first bar that ends after `ns`, or null.
  after(ns) {
    const { runs } = this, run = runs[bisect(runs.length, n => runs[n].start + runs[n].flat.at(-2) > ns)];
    return run ? this.at(run.first + bisect(run.flat.length / 3, n => run.start + run.flat[3 * n + 1] > ns)) : null;
  }

  // The instruction at `index`, or the nearest one in `direction`, which is 1 or -1.
  instructionFrom(index, direction) {
    let bar = this.at(index);
    while (bar && bar.role !== "instruction") bar = this.at(bar.index + direction);
    return bar;
  }
}

class Core {
  constructor(timeline, { name, blocks }) {
    this.name = name;
    this.lanes = timeline.pipes.map(pipe => new Lane(timeline, this, pipe, blocks)).filter(lane => lane.length);
  }

  // The instruction after or before `place`: a bar, or just a time `{ from }`. Of equals, the upper is first.
  neighbour(place, direction) {
    const row = bar => this.lanes.indexOf(bar.lane);
    const order = (a, b) => a.from - b.from || row(a) - row(b) || a.index - b.index;
    const candidates = this.lanes.map(lane => {
      const firstLater = bisect(lane.length, n => order(lane.at(n), place) > 0);
      const lastEarlier = bisect(lane.length, n => order(lane.at(n), place) >= 0) - 1;
      return lane.instructionFrom(direction > 0 ? firstLater : lastEarlier, direction);
    });
    return candidates.filter(Boolean).sort(order).at(direction > 0 ? 0 : -1);
  }
}

function duration(ns, digits = 4) {
  const [scale, unit] = [[1e9, "s"], [1e6, "ms"], [1e3, "µs"]].find(([scale]) => ns >= scale) ?? [1, "ns"];
  return `${Number((ns / scale).toPrecision(digits))} ${unit}`;
}

// A bar in words, as a few phrases.
function describe({ lane, from, to, role, name, line, bytes, block, kernel }) {
  const what = {
    instruction: name + (bytes ? `, ${bytes.toLocaleString("en")} B` : ""),
    latency: `Waiting for the result of ${name}`,
    extrapolated: `Extrapolated from the iterations before: ${name}`,
  };
  return [
    what[role],
    `${duration(to - from)}, from ${duration(from, 6)}`,
    `${lane.pipe} of ${lane.core.name}, block ${block} of kernel ${kernel}`,
    ...(line ? [`Ascend C line ${line}`] : []),
  ];
}
