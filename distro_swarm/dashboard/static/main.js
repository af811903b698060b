// Polls the node, and shows the page that the address names. All URLs are relative, for proxies.

import { byId, fill, html } from "./dom.js";
import { ago, capitalised } from "./format.js";
import { showOverview } from "./overview.js";
import { nameOf, pageOf, shortId } from "./parts.js";
import { showPeer } from "./peer.js";
import "./theme.js";

const STATS_VERSION = 1;
const TIMEOUT_MILLISECONDS = 10_000;
const PHASE_TONES = { training: "good", finished: "accent", stalled: "bad" };

let stats = null;
let heardAt = null;
let timer;
let latestRefresh = 0;

const phaseOf = ({ run, progress }) => (run.ended ? "Ended" : capitalised(progress.phase));
const peerInAddress = () => location.hash.match(/^#\/peer\/(\w+)/)?.[1];

async function get(path, isOptional = false) {
  const response = await fetch(path, { signal: AbortSignal.timeout(TIMEOUT_MILLISECONDS) });
  if (isOptional && [400, 404].includes(response.status)) return null;
  if (!response.ok) throw new Error(`${path} answered ${response.status}`);
  return response.json();
}

function showStatus(label, tone, warning = "") {
  byId("phase").className = `pill ${tone}`;
  fill("phase", label);
  fill("stale", warning);
  byId("stale").hidden = !warning;
  document.body.classList.toggle("stale", Boolean(warning) && stats?.progress.phase !== "finished");
}

function showSilence() {
  if (stats?.progress.phase === "finished") {
    showStatus(phaseOf(stats), "accent", "The run is over, and this node has stopped. These are its last figures.");
  } else {
    const since = stats ? ` These figures arrived ${ago(heardAt / 1000, Date.now() / 1000)}.` : "";
    showStatus("Offline", "idle", `This node is not answering; the run may be going on without it.${since} Retrying…`);
    fill("time-left", "Progress unknown");
    fill("time-note");
  }
}

function showPage(id, detail) {
  byId("overview").hidden = Boolean(id);
  byId("peer").hidden = !id;
  if (id) showPeer(id, detail, stats);
  else showOverview(stats);
  document.title = [detail && nameOf(detail.peer), stats.run.name, "distro-swarm"].filter(Boolean).join(" · ");
  const { name, role, id: node } = stats.node;
  fill("served-by", "As seen by ", html("a", { href: pageOf(node) }, html("bdi", {}, name || `${role} ${shortId(node)}`)), " · ");
}

async function refresh() {
  const [id, turn] = [peerInAddress(), ++latestRefresh];
  clearTimeout(timer);
  const answers = await Promise.all([get("api/stats"), id && get(`api/peers/${id}`, true)]).catch(() => null);
  if (turn !== latestRefresh) return;
  const isQuiet = !answers || answers[0].progress?.phase === "finished";
  const pause = isQuiet ? 3000 : 1000 + Math.min(4 * (answers[0].peers?.length ?? 0), 4000);
  if (!document.hidden) timer = setTimeout(refresh, pause);
  if (!answers) return showSilence();
  if (answers[0].version !== STATS_VERSION) {
    return showStatus("Outdated", "idle", "This node now runs another release. Reload the page.");
  }
  [stats, heardAt] = [answers[0], Date.now()];
  showStatus(phaseOf(stats), PHASE_TONES[stats.progress.phase] ?? "warn");
  showPage(id, answers[1]);
}

addEventListener("hashchange", () => {
  if (stats) showPage(peerInAddress()); // works while the node is away, too
  scrollTo(0, 0);
  refresh();
});
document.addEventListener("visibilitychange", () => document.hidden || refresh());
refresh();
