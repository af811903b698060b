// The page about one peer: the proof that its work counts.

import { Chart } from "./chart.js";
import { byId, fill, html, svg } from "./dom.js";
import { showEvents } from "./events.js";
import { ago, bytes, capitalised, compact, date, percent, plural, whole } from "./format.js";
import { empty, nameOf, selfReported, statePill, tile } from "./parts.js";

const JOULES_PER_KWH = 3.6e6;
const REPLICAS = {
  agrees: { value: "Identical", note: "Matches the majority", tone: "good" },
  differs: { value: "Differs", note: "From the majority", tone: "bad" },
};

const credits = new Chart("credit-chart", {
  lines: [{ label: "Credited", colour: "accent" }],
  format: whole,
  placeholder: "No update of this peer is in the log.",
});

function tiles({ credit, reported, replica }, { progress }) {
  const behind = credit && progress.round - credit.last_round;
  const latest = behind > 0 ? `${plural(behind, "round")} ago` : "The newest round";
  const share = credit ? `${percent(credit.tokens / progress.tokens)} of the run` : "None yet";
  return [
    { label: "Credited tokens", value: compact(credit?.tokens ?? 0), note: share },
    { label: "Rank", value: whole(credit?.rank), note: `${plural(credit?.updates ?? 0, "update")} in the log` },
    { label: "Last included in round", value: whole(credit?.last_round), note: credit ? latest : "Not yet" },
    { label: "Tokens per second", own: true, value: compact(reported.tokens_per_second), note: "Its own measure" },
    { label: "Replica", own: true, ...(REPLICAS[replica] ?? { value: "–", note: "Nothing to compare" }) },
  ].map(tile);
}

function exclusion({ round, message, forfeited }) {
  return [[`Excluded in round ${whole(round)}`, capitalised(message)], ["Forfeited tokens", whole(forfeited)]];
}

function facts({ role, first_seen, last_seen, reported, excluded }, now) {
  const energy = reported.joules == null ? "–" : `${compact(reported.joules / JOULES_PER_KWH)} kWh`;
  return [
    ...(excluded ? exclusion(excluded) : []),
    ["First seen", date(first_seen)],
    ["Last seen", ago(last_seen, now)],
    [["Role", selfReported()], role],
    [["Device", selfReported()], reported.device || "–"],
    [["At round", selfReported()], whole(reported.round)],
    [["Sent", selfReported()], bytes(reported.sent)],
    [["Received", selfReported()], bytes(reported.received)],
    [["GPU energy", selfReported()], energy],
  ].flatMap(([label, value]) => [html("dt", {}, label), html("dd", {}, html("bdi", {}, value))]);
}

function showIncluded({ round, value }) {
  const most = Math.max(1, ...value);
  const columns = round.map((number, index) => {
    const height = Math.max(4, (100 * value[index]) / most);
    const box = { x: index + 0.12, y: 100 - height, width: 0.76, height, class: value[index] ? "good" : "idle" };
    return svg("rect", box, svg("title", {}, `Round ${whole(number)}: ${plural(value[index], "token")}`));
  });
  const frame = { class: "columns", viewBox: `0 0 ${Math.max(round.length, 24)} 100`, preserveAspectRatio: "none" };
  fill("included", round.length ? svg("svg", frame, columns) : empty("No rounds yet."));
  fill("included-note", round.length > 0 && `Included in ${value.filter(Boolean).length} of ${round.length}`);
}

// `detail` is null if the node has not heard of the peer, and undefined until it has answered.
// Meanwhile the run's own list has all but the peer's curves and events.
export function showPeer(id, detail, stats) {
  const heading = (title, note) => html("div", {}, html("h1", {}, html("bdi", {}, title)), html("code", {}, note));
  const peer = detail?.peer ?? stats.peers.find((one) => one.id === id);
  fill("back", "← ", html("bdi", {}, stats.run.name || "The run"));
  byId("peer").className = !peer ? "missing" : detail ? "" : "partial";
  if (!peer) {
    const title = detail === null ? "This node has not heard of that peer" : "No answer about that peer yet";
    return fill("peer-head", heading(title, id));
  }
  fill("peer-head", heading(nameOf(peer), peer.id), statePill(peer));
  fill("peer-tiles", tiles(peer, stats));
  fill("peer-facts", facts(peer, stats.at));
  if (!detail) return;
  credits.show(peer.credit ? [detail.credit.round, detail.credit.value] : [[], []]);
  showIncluded(detail.recent);
  showEvents("peer-events", detail.events, [peer], stats.at);
}
