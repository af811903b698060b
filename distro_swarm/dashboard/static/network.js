// The picture of who is connected. Places follow from ids, so that it holds still between refreshes.

import { fill, svg } from "./dom.js";
import { plural } from "./format.js";
import { nameOf, namesakes, pageOf, stateOf, toneOf } from "./parts.js";

const [HALF_WIDTH, HALF_HEIGHT] = [172, 127];
const MOST_ON_A_RING = 40;
const MOST_LABELLED = 14;
const LABEL_CHARS = 14;
const GOLDEN_ANGLE = Math.PI * (3 - Math.sqrt(5));

const at = (angle, radius) =>
  [Math.sin(angle) * HALF_WIDTH, -Math.cos(angle) * HALF_HEIGHT].map((length) => Math.round(length * radius));
const onRing = (index, count, radius) => at((2 * Math.PI * (index + 0.5)) / count + Math.PI / 9, radius);

// Bootstraps go in the middle, and trainers around them: on a ring, or in a spiral when they are many.
function places(bootstraps, trainers) {
  const all = [...bootstraps, ...trainers];
  const place = (index) => {
    if (all.length > MOST_ON_A_RING) return at(index * GOLDEN_ANGLE, Math.sqrt(index / all.length));
    if (index < bootstraps.length) return onRing(index, bootstraps.length, bootstraps.length > 1 ? 0.3 : 0);
    // Trainers that faced each other would hide their link behind the middle.
    const isEven = trainers.length % 2 === 0;
    const shift = isEven && 2 * (index - bootstraps.length) >= trainers.length ? 0.25 : 0;
    return onRing(index - bootstraps.length + shift, trainers.length, 0.78);
  };
  return new Map(all.map((peer, index) => [peer, place(index)]));
}

function labelOf(peer) {
  const letters = [...nameOf(peer)];
  return letters.length > LABEL_CHARS ? `${letters.slice(0, LABEL_CHARS - 1).join("")}…` : nameOf(peer);
}

function marker(peer, [x, y], radius, label) {
  const side = 2 * radius + 2;
  return svg(
    "a",
    { href: pageOf(peer.id), class: toneOf(peer), tabindex: -1 },
    svg("title", {}, `${nameOf(peer)}: ${stateOf(peer)}`),
    peer.role === "bootstrap"
      ? svg("rect", { x: x - side / 2, y: y - side / 2, width: side, height: side, rx: side / 4 })
      : svg("circle", { cx: x, cy: y, r: radius }),
    label && svg("text", { x, y: y < -40 ? y - 14 : y + 22 }, label),
  );
}

export function showNetwork({ peers, links }) {
  const online = peers.filter((peer) => peer.online).sort((one, other) => (one.id < other.id ? -1 : 1));
  const withRole = (role) => online.filter((peer) => peer.role === role);
  const spots = places(withRole("bootstrap"), withRole("trainer"));
  const radius = Math.min(8, 60 / Math.sqrt(online.length + 1)).toFixed(1);
  const path = links.map(([one, other]) => `M${spots.get(peers[one])}L${spots.get(peers[other])}`).join("");
  const ids = namesakes(online, labelOf);
  const label = (peer) => online.length <= MOST_LABELLED && `${labelOf(peer)} ${ids.get(peer.id) ?? ""}`.trim();
  fill(
    "network",
    svg("path", { d: path, "stroke-width": Math.min(1.2, 6 / Math.sqrt(links.length + 1)).toFixed(2) }),
    [...spots].map(([peer, spot]) => marker(peer, spot, Number(radius), label(peer))),
  );
  fill("network-note", `${plural(online.length, "node")}, ${plural(links.length, "link")}`);
}
