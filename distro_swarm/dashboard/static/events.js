// The list of joins, drops and reorganisations.

import { fill, html } from "./dom.js";
import { ago, date, plural, whole } from "./format.js";
import { nameOf, pageOf, shortId } from "./parts.js";

const KINDS = {
  joined: ["good", () => "joined"],
  returned: ["good", () => "came back"],
  paused: ["idle", () => "paused"],
  left: ["idle", () => "left"],
  gone: ["bad", () => "dropped out"],
  excluded: ["bad", () => "was put out of the run"],
  started: ["idle", () => "This node started"],
  finished: ["accent", () => "The run finished"],
  jump: ["warn", () => "This node moved to a checkpoint"],
  reorg: ["warn", (event) => `Reorganised: ${plural(event.undone, "round")} replaced`],
};

export function showEvents(id, events, peers, now) {
  const names = new Map(peers.map((peer) => [peer.id, nameOf(peer)]));
  const items = events.map((event) => {
    const [tone, say] = KINDS[event.kind] ?? ["idle", () => event.kind];
    const name = event.peer && html("bdi", {}, names.get(event.peer) ?? shortId(event.peer));
    return html(
      "li",
      { class: tone },
      name && html("a", { href: pageOf(event.peer) }, name),
      html("span", {}, say(event)),
      html("time", { title: `${date(event.at)}, at round ${whole(event.round)}` }, ago(event.at, now)),
    );
  });
  fill(id, items.length ? items : html("li", { class: "empty" }, "Nothing yet."));
}
