// The top of the overview: progress and the key figures.

import { byId, fill, html } from "./dom.js";
import { ago, compact, date, duration, loss, percent, plural, whole } from "./format.js";
import { tile } from "./parts.js";

function outlook({ at, progress, run, swarm }) {
  const lastRound = progress.last_round_at ? `Last round ${ago(progress.last_round_at, at)}` : "";
  switch (progress.phase) {
    case "finished":
      return [run.ended ? "Ended by the host" : "Finished", progress.last_round_at ? date(progress.last_round_at) : ""];
    case "paused":
      return ["Paused by the host", lastRound];
    case "syncing":
      return ["Catching up", "This node is behind its neighbours"];
    case "stalled":
      if (swarm.trainers && swarm.trainers < run.round_needs) {
        return ["Too few trainers", `A round needs ${whole(run.round_needs)} to close on time`];
      }
      return [swarm.trainers ? "No recent progress" : "No trainers online", lastRound];
    case "waiting":
      if (progress.round > 0) return ["Waiting for the next round", lastRound];
      return swarm.trainers >= run.min_peers
        ? ["Starting", "The first round is on its way"]
        : ["Waiting for peers", `Starts with ${plural(run.min_peers, "trainer")}; ${swarm.trainers} here so far`];
    default:
      return progress.seconds_left == null
        ? ["Training", "Measuring the pace"]
        : [`${duration(Math.ceil(progress.seconds_left))} left`, `${duration(progress.round_seconds)} a round`];
  }
}

function replicas({ agreeing, differing }) {
  if (differing) {
    const note = `${whole(agreeing)} of ${whole(agreeing + differing)} match the majority`;
    return { value: `${whole(differing)} differ${differing === 1 ? "s" : ""}`, note, tone: "bad" };
  }
  if (!agreeing) return { value: "–", note: "Takes two to compare" };
  return { value: "Identical", note: `${whole(agreeing)} checksums match`, tone: "good" };
}

function tiles({ progress, swarm, history, held_out }) {
  const first = history.loss.findIndex(Boolean);
  const noLoss = history.loss.length ? "No peer has told it" : "No rounds yet";
  const firstLoss = first < 0 ? noLoss : `From ${loss(history.loss[first])} at round ${whole(history.round[first])}`;
  const measuredAt = held_out.round.length ? `At round ${whole(held_out.round.at(-1))}` : "Not measured yet";
  const speedNote = progress.phase === "finished" ? "In the last rounds" : "The whole swarm";
  return [
    { label: "Training loss", own: true, value: loss(progress.loss), note: firstLoss },
    { label: "Held-out loss", own: true, value: loss(held_out.value.at(-1)), note: measuredAt },
    { label: "Tokens per second", value: compact(progress.tokens_per_second), note: speedNote },
    { label: "Trainers online", value: whole(swarm.trainers), note: `and ${plural(swarm.bootstraps, "bootstrap")}` },
    { label: "Replicas", own: true, ...replicas(swarm) },
  ].map(tile);
}

export function showSummary(stats) {
  const { run, progress } = stats;
  const [headline, note] = outlook(stats);
  const share = Math.floor((1000 * progress.round) / run.planned) / 1000; // never 100% before the end
  fill("run-name", html("bdi", {}, run.name || "Unnamed run"));
  fill("run-facts", `${compact(run.parameters)} parameters · run ${run.id.slice(0, 8)}`);
  fill("time-left", headline);
  fill("time-note", note);
  Object.assign(byId("progress"), { max: run.planned, value: progress.round });
  fill("round", "Round ", html("b", {}, whole(progress.round)), ` of ${whole(run.planned)}${run.ended ? " planned" : ""} · ${percent(share)}`);
  const totals = [
    `${compact(progress.tokens)} tokens in ${plural(progress.updates, "update")}`,
    progress.epochs != null && `${progress.epochs.toFixed(2)} epochs`,
    progress.rate != null && `rate ${progress.rate.toExponential(1)}`,
  ];
  fill("totals", totals.filter(Boolean).join(" · "));
  fill("tiles", tiles(stats));
}
