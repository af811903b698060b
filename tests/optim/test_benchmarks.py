import math

import numpy as np
import pytest

from benchmarks.optimizer import problems, report, suite, train


@pytest.mark.parametrize("method", ["adamw", "muon", "demo", "local-steps", "distro-857-slow-half"])
def test_each_method_learns(method, monkeypatch):
    text = np.arange(2000, dtype=np.uint8) % 7
    monkeypatch.setattr(problems, "_tokens", lambda *_: (text, text))
    problem = problems.Problem(problems.SETTINGS["toy"], 0, None)
    assert train.METHODS[method](problem, 5e-3) > 0
    assert problem.held_out_loss() < math.log(256) - 0.3


def test_the_suite_tunes_on_one_seed_and_the_report_averages_the_best_rate(monkeypatch):
    rows = []

    def measure(setting, method, lr, seed, *_):
        rows.append({"method": method, "lr": lr, "seed": seed, "loss": lr + seed, "ratio": 1})
        return rows[-1]

    monkeypatch.setattr(suite, "measure", measure)
    monkeypatch.setattr("sys.argv", ["suite", "--only", "tiny"])
    suite.main()
    best = report.best_of([row for row in rows if row["method"] == "adamw"])
    assert (best.lr, best.seeds, best.loss) == (1e-3, 3, pytest.approx(1.001))
    assert {row["method"] for row in rows} <= set(train.METHODS)
