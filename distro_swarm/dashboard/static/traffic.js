// What a trainer sends, against what data-parallel training with all-reduce would send.

import { fill, html } from "./dom.js";
import { bytes, whole } from "./format.js";
import { bar, selfReported } from "./parts.js";

function headline({ all_reduce, gradient, sent, update }) {
  if (!(all_reduce && sent)) return [`${whole(gradient / update)}×`, "smaller than a bf16 gradient, for each update"];
  const ratio = Math.max(all_reduce / sent, sent / all_reduce);
  const times = ratio < 10 ? ratio.toFixed(1) : whole(ratio);
  return [`${times}×`, `${sent <= all_reduce ? "less" : "more"} than all-reduce would send`];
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
  const rows = [
    traffic.all_reduce
      ? ["Ring all-reduce in bf16", traffic.all_reduce, "idle"]
      : ["A gradient in bf16", traffic.gradient, "idle"],
    [["This swarm, all traffic", selfReported()], traffic.sent, "accent"],
    ["One update alone", traffic.update, "good"],
  ];
  const most = Math.max(...rows.map(([, value]) => value ?? 0));
  const [figure, meaning] = headline(traffic);
  fill(
    "traffic",
    html("p", { class: "muted" }, html("strong", {}, figure), ` ${meaning}`),
    rows.map(([label, value, tone]) =>
      html("div", {}, html("span", {}, label), html("b", {}, bytes(value)), bar(value / most, tone)),
    ),
    limit(traffic),
  );
}
