"""Prints the table of kept results and draws loss against bytes.

python -m benchmarks.optimizer.report --plot docs/optimizer-results.svg
"""

import argparse
from collections import defaultdict
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

from .problems import SETTINGS
from .train import METHODS, RESULTS, read_results


class Best(NamedTuple):
    """A method at the rate that did best on seed 0, averaged over the seeds run at that rate."""

    lr: float
    loss: float
    ratio: float
    seeds: int
    rates_tried: list[float]
    initial_loss: float | None

    @property
    def rates(self) -> str:
        return ", ".join(f"**{1e3 * lr:g}**" if lr == self.lr else f"{1e3 * lr:g}" for lr in self.rates_tried)


def best_of(rows: list[dict[str, Any]]) -> Best:
    first_seed = min(row["seed"] for row in rows)
    search = [row for row in rows if row["seed"] == first_seed]
    winner = min(search, key=lambda row: row["loss"])
    losses = [row["loss"] for row in rows if row["lr"] == winner["lr"]]
    rates = sorted(row["lr"] for row in search)
    return Best(
        winner["lr"], mean(losses), winner.get("ratio", 0), len(losses), rates, winner.get("initial_loss")
    )


def summarize(results: Path) -> dict[tuple[str, str], Best]:
    groups = defaultdict(list)
    for row in read_results(results):
        groups[row["setting"], row["method"]].append(row)
    return {(s, m): best_of(groups[s, m]) for s in SETTINGS for m in METHODS if (s, m) in groups}


def against(best: Best, adamw: Best | None) -> str:
    if adamw is None or adamw is best:
        return ""
    if best.initial_loss is None:
        return f"{best.loss / adamw.loss - 1:+.1%}"
    return f"{(best.initial_loss - best.loss) / (best.initial_loss - adamw.loss):.0%} of its gain"


def print_table(summary: dict[tuple[str, str], Best]) -> None:
    print("| Setting | Method | Ratio | Rates tried, ×10⁻³ | Seeds | Held-out loss | Against AdamW |")
    print("|---|---|--:|---|--:|--:|--:|")
    for (setting, method), best in summary.items():
        verdict = against(best, summary.get((setting, "adamw")))
        cells = [
            setting,
            method,
            f"{best.ratio:,.0f}×",
            best.rates,
            str(best.seeds),
            f"{best.loss:.3f}",
            verdict,
        ]
        print(f"| {' | '.join(cells)} |")


def plot(summary: dict[tuple[str, str], Best], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.set(
        xscale="log", xlabel="Bytes sent per 1,000 parameters, per peer and step", ylabel="Held-out loss"
    )
    axes.set_title("Loss against bytes: 0.49M parameters, 4 peers, 500 steps")
    axes.margins(0.15)
    for (setting, method), best in summary.items():
        if setting == "tiny" and not method.startswith("distro-857-"):  # variants would overlap
            point = (2000 / best.ratio, best.loss)
            axes.plot(*point, "o", color="tab:blue" if method.startswith("distro") else "tab:gray")
            axes.annotate(method, point, xytext=(6, 4), textcoords="offset points")
            if method == "adamw":
                axes.axhline(best.loss, color="tab:gray", linestyle=":")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "same ids every time"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--plot", type=Path, help="an .svg or .png file to write")
    args = parser.parse_args()
    summary = summarize(args.results)
    print_table(summary)
    if args.plot:
        plot(summary, args.plot)


if __name__ == "__main__":
    main()
