// Small pieces that several parts of the page share.

import { html, svg } from "./dom.js";
import { capitalised } from "./format.js";

const TONES = {
  training: "good",
  serving: "accent",
  connected: "accent",
  finished: "accent",
  downloading: "warn",
  "catching up": "warn",
  waiting: "warn",
  gone: "bad",
  revoked: "bad",
};

export const toneOf = (peer) => (peer.excluded || peer.replica === "differs" ? "bad" : (TONES[peer.state] ?? "idle"));
export const shortId = (id) => id.slice(-6); // all ids begin alike
export const nameOf = (peer) => peer.reported.name.trim() || `${peer.role} ${shortId(peer.id)}`;
export const pageOf = (id) => `#/peer/${id}`;
export const selfReported = () => html("span", { class: "own", title: "Self-reported" }, "†");
export const empty = (text) => html("p", { class: "empty" }, text);

export function stateOf(peer) {
  if (peer.state === "excluded" && peer.excluded) return `Excluded: ${peer.excluded.reason}`;
  return peer.online && peer.replica === "differs" ? "Weights differ" : capitalised(peer.state);
}

export function statePill(peer) {
  const title = peer.excluded ? { title: capitalised(peer.excluded.message) } : {};
  return html("span", { class: `pill ${toneOf(peer)}`, ...title }, stateOf(peer));
}

// Names are not unique. For each peer whose label another has too, this gives its short id.
export function namesakes(peers, labelOf = nameOf) {
  const counts = new Map();
  for (const label of peers.map(labelOf)) counts.set(label, (counts.get(label) ?? 0) + 1);
  return new Map(peers.filter((peer) => counts.get(labelOf(peer)) > 1).map(({ id }) => [id, shortId(id)]));
}

export function tile({ label, value, note, own = false, tone = "" }) {
  return html(
    "div",
    { class: `card tile ${tone}` },
    html("h2", {}, label, own && selfReported()),
    html("strong", {}, value),
    html("p", { class: "muted" }, note),
  );
}

// An SVG, since the page's security policy allows no style attributes.
export function bar(share, tone) {
  const width = `${share > 0 ? Math.max(100 * share, 1).toFixed(1) : 0}%`;
  return svg("svg", { class: `bar ${tone}`, "aria-hidden": true }, svg("rect", { width, height: "100%" }));
}
