// The lines that a visitor pastes: to install, to join, and to get the weights.

import { byId, fill, html } from "./dom.js";

const COPIED_MILLISECONDS = 2000;
const THEN = navigator.userAgent.includes("Windows") ? "; " : " && "; // Windows PowerShell has no &&

let stats;

function notes({ install, join }, machine) {
  const code = (text) => html("code", {}, text);
  const line = install[machine];
  const uv = html("a", { href: "https://docs.astral.sh/uv/getting-started/installation/" }, "uv");
  return [
    join.endsWith(" TOKEN") && [
      "The run is invite-only: replace ", code("TOKEN"), " with the one that its host makes for you with ",
      code("distro-bootstrap invite"), ". ",
    ],
    line && ["Installing takes ", uv, line.includes("@ git+") ? " and git" : "", ", and runs code from the address in the line. "],
    /@ (git\+)?file:/.test(line) && ["That address works only on this node's machine; ", code("--install-from URL"), " sets a public one."],
    !line && ["This node knows no public source to install from. Its owner can give one with ", code("--install-from URL"), "."],
  ].flat();
}

export function showJoin(latest = stats) {
  stats = latest;
  const { run, progress } = stats;
  const machine = byId("machine").value;
  const isOver = progress.phase === "finished";
  const command = run.join && (isOver ? `${run.join}${THEN}distro-peer export my-model` : run.join);
  const canInstall = Boolean(command && run.install[machine]);
  byId("install").hidden = !canInstall;
  fill("install-label", isOver ? "Install and get the weights on" : "Install and join on");
  fill("install-command", canInstall && `${run.install[machine]}${THEN}${command}`);
  fill("join-label", isOver ? "Get the weights" : canInstall ? "Join, if installed" : "Join");
  fill("join-command", command ?? "No bootstrap is in reach of this node. Ask the run's host for an address.");
  fill("join-note", command ? notes(run, machine) : []);
  byId("copy").hidden = !command;
}

// The clipboard API exists only on HTTPS and localhost, and many dashboards are on plain HTTP.
async function copy(element) {
  try {
    await navigator.clipboard.writeText(element.textContent);
    return true;
  } catch {
    getSelection().selectAllChildren(element);
    return document.execCommand("copy");
  }
}

for (const button of [byId("copy"), byId("copy-install")]) {
  button.addEventListener("click", async () => {
    fill(button, (await copy(byId(button.value))) ? "Copied" : "Selected");
    setTimeout(() => fill(button, "Copy"), COPIED_MILLISECONDS);
  });
}
if (navigator.userAgent.includes("Macintosh")) byId("machine").value = "apple";
byId("machine").addEventListener("change", () => showJoin());
