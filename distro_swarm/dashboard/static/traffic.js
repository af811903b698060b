// The size of an update, and all that trainers move, against an exchange of dense gradients.

import { fill, html } from "./dom.js";
import { bytes, date, plural, whole } from "./format.js";
import { bar, selfReported } from "./parts.js";

function headline(ratio, [less, more], ...meaning) {
  const factor = Math.max(ratio, 1 / ratio);
  const figure = html("strong", {}, `${factor < 10 ? factor.toFixed(1) : whole(factor)}×`);
  return html("p", { class: "muted" }, figure, ` ${ratio >= 1 ? less : more} `, ...meaning);
}

function allIn({ since, trainer_rounds, sent, received, dense, ratio }) {
  if (!ratio) return html("p", { class: "muted" }, "All traffic is shown once trainers have reported some rounds.");
  const rows = [
    ["Dense: a gradient each way, each round", dense, "idle"],
    ["All that trainers sent", sent, "accent"],
    ["All that trainers received", received, "accent"],
  ];
  const most = Math.max(dense, sent, received);
  const span = `Totals since ${date(since)}, over ${plural(trainer_rounds, "trainer-round")}`;
  return [
    headline(ratio, ["less", "more"], "traffic in all, sent and received", selfReported()),
    ...rows.map(([label, value, tone]) =>
      html("div", {}, html("span", {}, label), html("b", {}, bytes(value)), bar(value / most, tone)),
    ),
    html("p", { class: "muted" }, `${span}. They include joins, checkpoints, data and relaying.`),
  ];
}

function limit({ limited_by, network_wait }) {
  if (!limited_by) return [];
  const idle = `trainers wait for updates ${whole(100 * network_wait)}% of the time`;
  const parts =
    limited_by === "network"
      ? [html("b", {}, "The network limits this run:"), ` ${idle}. A hub or longer rounds would help.`]
      : [`Compute sets the pace: ${idle}.`];
  return html("p", { id: "limit", class: "muted" }, ...parts, selfReported());
}

export function showTraffic(traffic) {
  const { all_in, gradient, update, update_ratio } = traffic;
  fill(
    "traffic",
    headline(update_ratio, ["smaller", "larger"], `updates: ${bytes(update)}, not ${bytes(gradient)}`),
    allIn(all_in),
    limit(traffic),
  );
}
