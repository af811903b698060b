// Light or dark: the system's choice, until the viewer makes one.

import { repaintCharts } from "./chart.js";
import { byId } from "./dom.js";

const system = matchMedia("(prefers-color-scheme: dark)");
const root = document.documentElement.dataset;

function withStorage(use) {
  try {
    return use(localStorage);
  } catch {
    return null; // a browser may refuse storage
  }
}

root.theme = withStorage((storage) => storage.getItem("theme")) ?? "";
system.addEventListener("change", repaintCharts);
byId("theme").addEventListener("click", () => {
  const usual = system.matches ? "dark" : "light";
  const chosen = (root.theme || usual) === "dark" ? "light" : "dark";
  root.theme = chosen === usual ? "" : chosen;
  withStorage((storage) => storage.setItem("theme", root.theme));
  repaintCharts();
});
