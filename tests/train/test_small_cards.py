"""However a peer arranges its memory, it learns, and its replica is the others'."""

import msgspec
import pytest
import torch
import torch.nn.functional as F

from distro_swarm.core.config import Config
from distro_swarm.node.resources.budget import Room, choose_mode, fit
from distro_swarm.protocol.errors import UserError
from distro_swarm.train.compute import engine, precision
from distro_swarm.train.compute.memory_modes import LEAN, MEMORY_MODES, OFFLOADED
from distro_swarm.train.data.sampling import Draw
from distro_swarm.train.learner import Learner
from tests.devices import NO_GPU
from tests.train.runs import build, compute, opened, train

DEVICES = ["cpu", pytest.param("cuda:0", marks=NO_GPU)]


@pytest.fixture
def run(tmp_path):
    return build(tmp_path)


def flat_gradient(learner):
    grads = learner.gradients_on(Draw(learner.manifest.id, b"a", 1), range(4))
    return torch.cat([grad.float().cpu().flatten() for grad in grads.values()])


@pytest.mark.parametrize("device", DEVICES)
def test_every_mode_learns_and_holds_the_same_weights(run, device):
    learners = [Learner(*run, torch.device(device), mode=one) for one in MEMORY_MODES]
    plain = opened(*run)
    for learner in learners:
        learner.load_weights(run[0].weights)
        assert F.cosine_similarity(flat_gradient(learner), flat_gradient(plain), 0) > 0.99

    train(plain, *learners, rounds=6)

    assert {learner.checksum() for learner in learners} == {plain.checksum()}
    for learner in learners:
        assert learner.held_out_loss() == pytest.approx(plain.held_out_loss(), 0.01)
        assert compute(learner, 7, look_ahead=True).loss < compute(learner, 7).loss


def test_a_lean_momentum_takes_back_what_was_lost(run):
    lean, roomy = opened(*run, mode=LEAN), opened(*run)
    for learner in (lean, roomy):
        learner.put_back(compute(learner).payload)

    half, full = (learner.compressor.state_dict()["momentum"] for learner in (lean, roomy))
    assert half.dtype == torch.bfloat16
    torch.testing.assert_close(half.float(), full, atol=0.06, rtol=0.02)


def test_a_momentum_outlives_a_change_of_mode(run, tmp_path):
    roomy, lean = opened(*run), opened(*run, mode=OFFLOADED)
    compute(roomy)
    for saved, loaded in ((roomy, lean), (lean, opened(*run))):
        saved.save_momentum(tmp_path / "momentum")
        loaded.load_momentum(tmp_path / "momentum")

        momenta = (one.compressor.state_dict()["momentum"].bfloat16() for one in (roomy, loaded))
        assert torch.equal(*momenta)


def test_fp16_lowers_its_loss_scale_until_the_gradients_fit(run, monkeypatch):
    plain = opened(*run)
    monkeypatch.setattr(engine, "compute_type", lambda *_, **__: torch.float16)
    monkeypatch.setattr(precision, "FIRST_SCALE", 2.0**30)
    learner = opened(*run, mode=OFFLOADED)
    assert not flat_gradient(learner).isfinite().all()

    assert compute(learner).loss == pytest.approx(compute(plain).loss, 0.01)
    assert F.cosine_similarity(flat_gradient(learner), flat_gradient(plain), 0) > 0.99


def test_the_mode_follows_the_card(run):
    manifest = msgspec.structs.replace(run[0], parameters=1_204_881_408)
    chosen = [choose_mode(manifest, gigabytes * 10**9, is_gpu=True) for gigabytes in (80, 24, 16, 12, 8)]
    assert [one.name for one in chosen] == ["roomy", "narrow", "compact", "split", "offloaded"]

    def undo_bytes(host_gigabytes):
        return fit(manifest, Config(True), Room(8 * 10**9, "", 10**12, "", True, host_gigabytes * 10**9))[
            1
        ].undo_bytes

    assert undo_bytes(32) > undo_bytes(16) == 0
    with pytest.raises(UserError, match="host memory"):
        undo_bytes(6)
    assert undo_bytes(64) >= 2 * 4 * manifest.parameters, "enough to undo four rounds"


@pytest.mark.parametrize("shape", [(3, 5, 40), (40, 5, 3), (3, 40, 5), (0, 2, 2)])
def test_a_product_in_strips_is_the_whole_product(shape, monkeypatch):
    monkeypatch.setattr(precision, "STRIP_ELEMENTS", 32)
    left, right = (torch.randint(-3, 4, sides).bfloat16() for sides in (shape[:2], shape[1:]))

    with precision.computing_in(torch.bfloat16, torch.device("cpu")):
        product = left @ right

    assert torch.equal(product.float(), left.float() @ right.float())
