// Who is on probation, under audit or excluded.

import { byId, fill, html } from "./dom.js";
import { percent, plural } from "./format.js";

const MODES = { work: "Open to anyone whose work checks out", invite: "By invitation", open: "Open" };

export function showAdmission({ admission, peers }) {
  byId("admission-card").hidden = !admission;
  if (!admission) return;
  const { mode, members, applicants, suspects, excluded } = admission;
  const names = new Map(peers.map(({ id, reported }) => [id, reported.name]));
  const row = (id, state, share) =>
    html("tr", {}, [
      html("td", {}, names.get(id) || `…${id.slice(-8)}`),
      html("td", {}, state),
      html("td", { class: "number" }, percent(share)),
    ]);
  const counts = members === null ? [] : [plural(members, "member")];
  byId("admission-note").textContent = [MODES[mode], ...counts, `${excluded} excluded`].join(" · ");
  fill("admission", [
    ...applicants.map(({ id, approval }) => row(id, "On probation", approval)),
    ...suspects.map(({ id, reason, accusers, share }) => row(id, `${plural(accusers, "finding")}: ${reason}`, share)),
  ]);
  byId("admission-table").hidden = !applicants.length && !suspects.length;
}
