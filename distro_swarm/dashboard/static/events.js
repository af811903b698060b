// The list of joins, drops, orders and reorganisations.

import { fill, html } from "./dom.js";
import { ago, date, plural, whole } from "./format.js";
import { nameOf, namesakes, pageOf, shortId } from "./parts.js";

const KINDS = {
  joined: ["good", () => "joined"],
  returned: ["good", () => "came back"],
  paused: ["idle", () => "paused"],
  left: ["idle", () => "left"],
  done: ["accent", () => "finished"],
  gone: ["bad", () => "dropped out"],
  excluded: ["bad", (_, peer) => (peer?.state === "revoked" ? "was revoked" : "was put out of the run")],
  started: ["idle", () => "This node started"],
  run_paused: ["warn", () => "The host paused the run"],
  run_resumed: ["good", () => "The host resumed the run"],
  run_extended: ["accent", () => "The host extended the run"],
  run_ended: ["accent", () => "The host ended the run"],
  run_changed: ["accent", () => "The host changed the settings"],
  run_rolled_back: ["warn", () => "The host rolled the weights back"],
  data_added: ["accent", () => "The host added data"],
  finished: ["accent", () => "The run finished"],
  jump: ["warn", () => "This node moved to a checkpoint"],
  reorg: ["warn", (event) => `Reorganised: ${plural(event.undone, "round")} replaced`],
};

const ORDERS = { set: "change settings", rollback: "roll back", "add-data": "add data", successor: "name a successor" };

function pendingOrder(kind) {
  const when = html("time", { title: "An order takes effect with the next round that a peer trains" }, "next round");
  return html("li", { class: "warn" }, html("span", {}, `The host's order to ${ORDERS[kind] ?? kind}`), when);
}

export function showEvents(id, events, peers, now, pending = []) {
  const [known, ids] = [new Map(peers.map((peer) => [peer.id, peer])), namesakes(peers)];
  const items = events.map((event) => {
    const [tone, say] = KINDS[event.kind] ?? ["idle", () => event.kind];
    const peer = known.get(event.peer);
    const name = event.peer && html("bdi", {}, peer ? nameOf(peer) : shortId(event.peer));
    return html(
      "li",
      { class: tone },
      name && html("a", { href: pageOf(event.peer) }, name, ids.has(event.peer) && html("code", {}, ids.get(event.peer))),
      html("span", {}, say(event, peer)),
      html("time", { title: `${date(event.at)}, at round ${whole(event.round)}` }, ago(event.at, now)),
    );
  });
  items.unshift(...pending.map(pendingOrder).reverse());
  fill(id, items.length ? items : html("li", { class: "empty" }, "Nothing yet."));
}
