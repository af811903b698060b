// The peer table: sorted, filtered and cut into pages in the browser.

import { byId, fill, html } from "./dom.js";
import { compact, whole } from "./format.js";
import { bar, nameOf, pageOf, shortId, stateOf, statePill } from "./parts.js";

const PAGE_ROWS = 10;
const ASCENDING = 1;
const DESCENDING = -1;
const COLUMNS = {
  rank: [ASCENDING, (peer) => peer.credit?.rank],
  name: [ASCENDING, nameOf],
  device: [ASCENDING, (peer) => peer.reported.device || null],
  speed: [DESCENDING, (peer) => peer.reported.tokens_per_second],
  state: [ASCENDING, (peer) => `${peer.online ? 0 : 1} ${stateOf(peer)}`],
  credit: [DESCENDING, (peer) => peer.credit?.tokens],
};
const collate = new Intl.Collator("en", { numeric: true }).compare;

let stats;
let order = { column: "credit", direction: DESCENDING };
let page = 0;

// Unknown values go last in both directions.
function compare(one, other) {
  const [first, second] = [one, other].map(COLUMNS[order.column][1]);
  if (first == null || second == null) return (first == null) - (second == null);
  return order.direction * (typeof first === "string" ? collate(first, second) : first - second);
}

function row(peer, mostTokens) {
  const { credit, reported } = peer;
  const device = reported.device || (peer.role === "bootstrap" ? "bootstrap" : "–");
  return html(
    "tr",
    { class: peer.online || peer.state === "finished" ? "" : "away", "data-peer": peer.id },
    html("td", { class: "rank" }, credit && whole(credit.rank)),
    html(
      "td",
      { class: "name" },
      html("a", { href: pageOf(peer.id), title: nameOf(peer) }, html("bdi", {}, nameOf(peer))),
      html("small", {}, html("code", {}, shortId(peer.id)), html("bdi", {}, device)),
    ),
    html("td", { class: "device", title: device }, html("bdi", {}, device)),
    html("td", { class: "speed number" }, compact(reported.tokens_per_second)),
    html("td", { class: "state" }, statePill(peer)),
    html(
      "td",
      { class: "credit number", title: `${whole(credit?.tokens ?? 0)} tokens` },
      compact(credit?.tokens),
      credit && bar(credit.tokens / mostTokens, "accent"),
    ),
  );
}

export function showTable(latest = stats) {
  stats = latest;
  const wanted = byId("filter").value.trim().toLowerCase();
  const matches = (peer) =>
    [nameOf(peer), peer.id, peer.reported.device, peer.role, stateOf(peer)].some((text) => text.toLowerCase().includes(wanted));
  const peers = stats.peers.filter(matches).sort(compare);
  const lastPage = Math.max(0, Math.ceil(peers.length / PAGE_ROWS) - 1);
  page = Math.min(page, lastPage);
  const first = page * PAGE_ROWS;
  const rows = peers.slice(first, first + PAGE_ROWS).map((peer) => row(peer, stats.peers[0].credit?.tokens));
  fill("rows", rows.length ? rows : html("tr", {}, html("td", { colspan: 4, class: "empty" }, "No peer matches.")));

  for (const heading of byId("columns").querySelectorAll("th")) {
    const direction = order.direction === ASCENDING ? "ascending" : "descending";
    heading.setAttribute("aria-sort", heading.dataset.sort === order.column ? direction : "none");
  }
  const unlisted = stats.swarm.known - stats.peers.length;
  const range = `${whole(first + 1)}–${whole(first + rows.length)} of ${whole(peers.length)}`;
  fill("page-note", range, unlisted > 0 && ` (${whole(unlisted)} more are not listed)`);
  byId("pager").hidden = lastPage === 0;
  byId("previous").disabled = page === 0;
  byId("next").disabled = page === lastPage;
}

function turnTo(number) {
  page = number;
  showTable();
}

byId("columns").addEventListener("click", (event) => {
  const column = event.target.closest("th")?.dataset.sort;
  if (!column) return;
  order = { column, direction: column === order.column ? -order.direction : COLUMNS[column][0] };
  turnTo(0);
});
byId("filter").addEventListener("input", () => turnTo(0));
byId("previous").addEventListener("click", () => turnTo(page - 1));
byId("next").addEventListener("click", () => turnTo(page + 1));
