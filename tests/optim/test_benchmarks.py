import math

import numpy as np
import pytest
import torch

from benchmarks.optimizer import baselines, problems, report, rules, stacked, suite, train


@pytest.mark.parametrize("method", ["adamw", "muon", "demo", "sparseloco-15", "distro-857-slow-half"])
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


def test_sparseloco_keeps_each_tiles_largest_values_in_two_sizes():
    matrix = torch.randn(128, 192) * torch.linspace(0.1, 1, 192)
    kept = baselines.largest_in_two_bits(matrix, 100)

    tile, sent = matrix[64:, :64], kept[64:, :64]
    assert sent.count_nonzero() == 100 and tile[sent != 0].abs().min() > tile[sent == 0].abs().max()
    assert len(kept.abs().unique()) == 3 and (kept * matrix >= 0).all()


def test_the_stacked_model_gives_each_peer_its_own_gradient():
    plain, taken = (problems.Problem(problems.SETTINGS["toy"], 0, None) for _ in range(2))
    stacks = {name: torch.stack([2 * p.data, p.data]) for name, p in taken.parameters.items()}

    both = stacked.StackedModel(taken).gradients(1, stacks, range(2))

    torch.testing.assert_close({name: one[1] for name, one in both.items()}, plain.gradients(1, range(1, 2)))


def test_the_quick_rule_trains_as_the_product_does():
    setting = problems.Setting(4, 4, 32, rounds=30, width=64, layers=1, held_out_sequences=64)
    quick, real = (problems.Problem(setting, 0, None) for _ in range(2))

    rules.Swarm(quick, 5e-3, rules.Rule()).train()
    train.METHODS["distro-857"](real, 5e-3)

    assert quick.held_out_loss() == pytest.approx(real.held_out_loss(), rel=0.03)
