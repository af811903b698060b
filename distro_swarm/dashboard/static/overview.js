// The page about the whole run.

import { Chart } from "./chart.js";
import { byId, fill } from "./dom.js";
import { showEvents } from "./events.js";
import { compact, duration, loss, plural } from "./format.js";
import { showJoin } from "./join.js";
import { showNetwork } from "./network.js";
import { showSummary } from "./summary.js";
import { showTable } from "./table.js";
import { showAdmission } from "./admission.js";
import { showTraining } from "./training.js";
import { showTraffic } from "./traffic.js";

const UNTIMED = "Appears once this node has timed a round.";

const losses = new Chart("loss-chart", {
  lines: [
    { label: "Training", colour: "accent" },
    { label: "Held-out", colour: "second", dots: true },
  ],
  format: loss,
  tick: (value) => String(Number(value.toPrecision(5))),
  fromZero: false,
  placeholder: "The loss appears once a peer has told it.",
});
const speeds = new Chart("speed-chart", {
  lines: [{ label: "Swarm", colour: "good" }],
  format: compact,
  placeholder: UNTIMED,
});
const times = new Chart("time-chart", {
  lines: [{ label: "Round", colour: "accent" }],
  format: duration,
  tick: (seconds) => `${compact(seconds)} s`,
  placeholder: UNTIMED,
});

let stats;
let range = "history";

function showCharts() {
  const rounds = stats[range];
  const { round, value } = stats.held_out;
  const skipped = range === "recent" ? round.filter((one) => one < rounds.round[0]).length : 0;
  const told = rounds.loss.map((one) => one || null); // 0 means that nobody told it
  losses.show([rounds.round, told], [round.slice(skipped), value.slice(skipped)]);
  speeds.show([rounds.round, rounds.tokens_per_second]);
  times.show([rounds.round, rounds.round_seconds]);
}

export function showOverview(latest) {
  stats = latest;
  showSummary(stats);
  showJoin(stats);
  showCharts();
  showTraining(stats);
  showAdmission(stats);
  showNetwork(stats);
  showTraffic(stats.traffic);
  showTable(stats);
  showEvents("events", stats.events, stats.peers, stats.at, stats.run.pending);
  fill("reorgs", plural(stats.progress.reorgs, "reorganisation"));
}

byId("range").addEventListener("click", ({ target }) => {
  if (!target.value) return;
  range = target.value;
  for (const button of byId("range").children) button.setAttribute("aria-pressed", button === target);
  showCharts();
});
