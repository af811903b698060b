// A uPlot line chart over rounds, which follows its box's size and the page's colours.

import { byId, fill, html } from "./dom.js";
import { compact, whole } from "./format.js";
import { empty } from "./parts.js";

const WHOLE_STEPS = Array.from({ length: 10 }, (_, power) => [1, 2, 5].map((step) => step * 10 ** power)).flat();
const FONT = "11px Inter, system-ui, sans-serif";
const MOST_DOTS = 40;
const charts = [];

// The tokens use light-dark(), which only an element can resolve.
function colour(token) {
  const probe = html("i");
  probe.style.color = `var(--${token})`;
  document.body.append(probe);
  const resolved = getComputedStyle(probe).color;
  probe.remove();
  return resolved;
}

export const repaintCharts = () => charts.forEach((chart) => chart.repaint());

export class Chart {
  #box;
  #key = html("div", { class: "key" });
  #plot = null;
  #settings;
  #data = [[]];

  // Each of `lines` has a label, a colour token, and `dots` if it has few points.
  constructor(id, { lines, format, tick = compact, fromZero = true, placeholder }) {
    this.#settings = { lines, format, tick, fromZero, placeholder };
    this.#box = html("div", { class: "plot", role: "img" });
    byId(id).append(this.#key, this.#box);
    new ResizeObserver(() => this.#plot?.setSize(this.#size())).observe(this.#box);
    charts.push(this);
  }

  setLines(lines) {
    if (JSON.stringify(lines) === JSON.stringify(this.#settings.lines)) return;
    this.#settings.lines = lines;
    this.#plot?.destroy();
    this.#plot = null;
  }

  // One [rounds, values] pair for each line.
  show(...lines) {
    const data = uPlot.join(lines);
    if (this.#plot && JSON.stringify(data) === JSON.stringify(this.#data)) return;
    this.#data = data;
    this.#box.dataset.points = data[0].length;
    if (this.#plot && this.#hasValues()) this.#plot.setData(data);
    else this.repaint();
    this.#describe();
  }

  repaint() {
    this.#plot?.destroy();
    this.#plot = null;
    fill(this.#box, !this.#hasValues() && empty(this.#settings.placeholder));
    if (this.#hasValues()) this.#plot = new uPlot(this.#options(), this.#data, this.#box);
  }

  #hasValues() {
    return this.#data.slice(1).some((values) => values.some((value) => value != null));
  }

  #size() {
    return { width: this.#box.clientWidth || 300, height: this.#box.clientHeight || 150 };
  }

  // The key shows the values under the pointer, or else the latest.
  #describe() {
    const index = this.#plot?.cursor.idx ?? this.#data[0].length - 1;
    const entries = (this.#hasValues() ? this.#settings.lines : []).map((line, position) => {
      const value = this.#data[position + 1].findLast((one, at) => at <= index && one != null);
      return html("span", { class: line.colour }, `${line.label} `, html("b", {}, this.#settings.format(value)));
    });
    const round = entries.length > 0 && html("span", { class: "at" }, `round ${whole(this.#data[0][index])}`);
    fill(this.#key, entries, round);
    const summary = [...this.#key.children].map((entry) => entry.textContent).join(", ");
    this.#box.setAttribute("aria-label", summary || this.#settings.placeholder);
  }

  #options() {
    const { lines, tick, fromZero } = this.#settings;
    const axis = { stroke: colour("muted"), font: FONT, ticks: { show: false }, gap: 6 };
    const grid = { stroke: colour("line"), width: 1 };
    const roundTicks = (_, rounds) => rounds.map(rounds.at(-1) - rounds[0] >= rounds.at(-1) / 4 ? compact : whole);
    const series = lines.map((line) => {
      const stroke = colour(line.colour === "idle" ? "muted" : line.colour);
      const dots = (plot, position) =>
        plot.data[position].filter((value) => value != null).length <= (line.dots ? MOST_DOTS : 1);
      return {
        stroke,
        width: 1.75,
        dash: line.dashed ? [5, 4] : undefined,
        fill: fromZero ? stroke.replace(")", ", 0.1)") : undefined,
        spanGaps: line.dots,
        points: { show: dots, size: 5, fill: stroke },
      };
    });
    return {
      ...this.#size(),
      padding: [8, 14, 0, 0],
      legend: { show: false },
      cursor: { y: false, drag: { x: false, y: false } },
      scales: {
        x: { time: false, range: (_, first, last) => [first, Math.max(last, first + 1)] },
        y: fromZero ? { range: (_, __, highest) => [0, highest * 1.15 || 1] } : {},
      },
      axes: [
        { ...axis, size: 24, space: 64, grid: { show: false }, incrs: WHOLE_STEPS, values: roundTicks },
        { ...axis, size: 46, grid, values: (_, values) => values.map(tick) },
      ],
      series: [{}, ...series],
      hooks: { setCursor: [() => this.#describe()] },
    };
  }
}
