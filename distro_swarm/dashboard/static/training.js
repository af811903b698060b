// The cards about what is trained on, and how the model scores.

import { Chart } from "./chart.js";
import { byId, fill, html } from "./dom.js";
import { compact, loss, percent, plural, whole } from "./format.js";
import { tile } from "./parts.js";

const COLOURS = ["accent", "second", "good", "warn", "bad", "idle"];
const precise = (value) => String(Number(value.toPrecision(4)));
const options = { format: loss, tick: precise, fromZero: false, lines: [] };
const bySource = new Chart("source-chart", { ...options, placeholder: "Appears with the first checkpoint." });
const scores = new Chart("score-chart", { ...options, placeholder: "Appears once an evaluator has scored a checkpoint." });

function showCurves(chart, curves) {
  const entries = Object.entries(curves);
  const line = ([label], at) => ({ label, colour: COLOURS[at % COLOURS.length], dots: true, dashed: at >= COLOURS.length });
  chart.setLines(entries.map(line));
  chart.show(...(entries.length ? entries.map(([, curve]) => [curve.round, curve.value]) : [[[]]]));
}

function stageTile({ first_layer, holders, tokens_per_second, is_bottleneck }, at) {
  const verdict = holders ? (is_bottleneck ? " · the bottleneck" : "") : " · pipelines wait";
  return tile({
    label: `Stage ${at + 1}, from layer ${first_layer}`,
    own: true,
    value: holders ? `${compact(tokens_per_second)} tokens/s` : "Empty",
    note: plural(holders, "peer") + verdict,
    tone: holders ? (is_bottleneck ? "warn" : "") : "bad",
  });
}

// Commands stand between backticks.
const withCode = (text) => text.split("`").map((part, at) => (at % 2 ? html("code", {}, part) : part));

export function showTraining({ alerts, data, held_out_by_source, evaluation, stages }) {
  byId("stages").hidden = !stages.length;
  fill("stages", stages.map(stageTile));

  fill("alerts", alerts.map(({ message }) => html("p", { class: "banner" }, withCode(message))));
  byId("alerts").hidden = !alerts.length;

  for (const id of ["source-card", "mixture-card"]) byId(id).hidden = data.length < 2;
  showCurves(bySource, held_out_by_source);
  const cell = (text) => html("td", { class: "number" }, text);
  const epochs = (source) => (source.epochs == null ? `${compact(source.tokens)} read` : source.epochs.toFixed(2));
  const row = (one) => html("tr", {}, html("td", {}, one.name), [percent(one.weight), percent(one.share), epochs(one)].map(cell));
  fill("mixture", data.map(row));

  for (const id of ["score-card", "sample-card"]) byId(id).hidden = !evaluation;
  if (!evaluation) return;
  showCurves(scores, evaluation.scores);
  fill("sample-round", evaluation.round != null && `round ${whole(evaluation.round)}`);
  const sample = ({ prompt, text }) => html("p", {}, html("b", {}, html("bdi", {}, prompt)), html("bdi", {}, text));
  const none = html("p", { class: "empty" }, "Samples appear from this node, or from the evaluator that the host names.");
  fill("samples", evaluation.samples.length ? evaluation.samples.map(sample) : none);
}
