from pathlib import Path

import pytest

from distro_swarm.protocol.errors import UserError
from distro_swarm.train.export.zero_shot import run_benchmarks
from tests.train.runs import build, opened, train


@pytest.fixture(autouse=True)
def at_the_root(tmp_path, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)


@pytest.mark.parametrize(("text", "accuracy"), [("path self items Error ", 1), ("qzxj zzqk xkcqj Jqqxz ", 0)])
def test_a_local_task_is_scored_with_the_runs_weights(tmp_path, text, accuracy):
    (tmp_path / "words.txt").write_text(text * 50)
    learner = opened(*build(tmp_path, data='path = "words.txt"'))
    train(learner, rounds=10)
    scores = run_benchmarks(learner, ["examples/zero_shot/python_words.yaml"], None)
    assert scores == {"python_words": {"acc": accuracy, "acc_stderr": 0}}


def test_a_broken_task_file_is_explained(tmp_path):
    (tmp_path / "task.yaml").write_text("task: [")
    with pytest.raises(UserError, match="lm-eval could not run"):
        run_benchmarks(opened(*build(tmp_path)), [str(tmp_path / "task.yaml")], None)
