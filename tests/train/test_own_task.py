import pytest
import safetensors.torch
import torch
from torch import nn

from distro_swarm.protocol.errors import UserError
from distro_swarm.train.requirements import check_can_train
from distro_swarm.train.tasks.plugin import Task
from tests.train.runs import build, opened, train


class FarFromZero(Task):
    """Its inputs are so far from batch norm's initial statistics that it needs measured ones."""

    def model(self):
        return nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 1))

    def batch(self, size, generator):
        centre = float(self.data.read_text()) if self.data else self.settings["centre"]
        noise = torch.randn(size, 4, generator=generator)
        return {"x": centre + noise, "y": noise[:, :1]}

    def loss(self, model, batch):
        return nn.functional.mse_loss(model(batch["x"]), batch["y"])

    def held_out(self):
        return [self.batch(100, torch.Generator().manual_seed(0))]


@pytest.fixture
def installed(tmp_path, monkeypatch):
    info = tmp_path / "site/far_tasks-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: far-tasks\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        f"[distro_swarm.tasks]\nfar = {__name__}:FarFromZero\nplain = json:loads\nbroken = json:absent\n"
    )
    monkeypatch.syspath_prepend(info.parent)
    return info


def build_far(folder, model="", data=""):
    return build(folder, f'task = "far"\nsettings.centre = 50\n{model}', data, optimizer="lr = 0.02")


def test_a_task_with_batch_norm_learns_and_exports_usable_statistics(installed, tmp_path):
    run = build_far(tmp_path)
    first, second, bystander = opened(*run), opened(*run), opened(*run)
    train(first, second, rounds=20)
    assert first.checksum() == second.checksum()
    assert first.held_out_loss() == second.held_out_loss() < 0.2
    bystander.restore(first.snapshot())
    bystander.export(tmp_path / "out")
    task = FarFromZero({"centre": 50}, None)
    model = task.model().eval()
    safetensors.torch.load_model(model, tmp_path / "out/model.safetensors")
    assert task.loss(model, task.held_out()[0]).item() == pytest.approx(first.held_out_loss())
    assert opened(*build_far(tmp_path, 'weights = "out"')).checksum() == first.checksum()


def test_a_frozen_batch_norm_keeps_its_statistics(installed, tmp_path):
    learner = opened(*build_far(tmp_path, 'freeze = "0"'))
    train(learner, rounds=1)
    learner.held_out_loss()
    assert not learner.objective.model[0].running_mean.any()


def test_a_private_task_gets_the_peers_path(installed, tmp_path):
    (tmp_path / "mine").write_text("-7")
    learner = opened(*build_far(tmp_path, data="private = true"), private_data=tmp_path / "mine")
    learner.held_out_loss()
    assert learner.objective.model[0].running_mean.mean() == pytest.approx(-7, abs=0.2)


def test_a_peer_that_lacks_the_task_is_told_what_to_install(installed, tmp_path):
    manifest, _ = build_far(tmp_path)
    (installed / "entry_points.txt").unlink()
    with pytest.raises(UserError, match=r"'far' is not installed.*pip install .*far-tasks$"):
        check_can_train(manifest, None)


@pytest.mark.parametrize(
    ("name", "message"),
    [("near", "Installed tasks: .*far"), ("plain", "is not a task"), ("broken", "cannot be loaded")],
)
def test_an_unusable_task_is_explained(installed, tmp_path, name, message):
    with pytest.raises(UserError, match=message):
        build(tmp_path, f'task = "{name}"', "")
