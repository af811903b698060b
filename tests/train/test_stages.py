"""Stages in one process: their gradients, what passes between them, and the runs that cannot have them."""

import math

import pytest
import torch
import torch.nn.functional as F

from distro_swarm.optim import Contribution
from distro_swarm.protocol.errors import FormatError, UserError
from distro_swarm.protocol.stages import stage_indexes
from distro_swarm.train.data.sampling import Draw
from distro_swarm.train.stages import wire
from distro_swarm.train.stages.learner import StageLearner
from tests.devices import CUDA, NO_GPU, pretend_gpu
from tests.train.runs import CPU, MINI_LLAMA, build, compute, opened

THREE_LAYERS = MINI_LLAMA.replace("layers = 1", "layers = 3")
SWARM = "stages = 3\ntoken_cap = 256"


def stages_of(manifest, blobs, device=CPU):
    learners = [StageLearner(manifest, blobs, device, stage=stage) for stage in (1, 2, 3)]
    for learner, index in zip(
        learners, stage_indexes(blobs.index(manifest.weights), manifest.stages), strict=True
    ):
        learner.load_weights(index.id)
        learner.samples = 0
    return learners


def pass_through(learners):
    received = [learners[0].next_batch(Draw(learners[0].manifest.id, b"a", 1))[0]]
    for learner in learners[:-1]:
        received.append(learner.forward(received[-1]))
    gradient = b""
    for learner, own in zip(reversed(learners), reversed(received), strict=True):
        gradient, loss, tokens = learner.backward(own, gradient)
    return loss / tokens


@pytest.mark.parametrize(
    "model",
    ["preset", "mistral", "gpt_neox", "preset on a gpu", pytest.param("preset on cuda", marks=NO_GPU)],
)
def test_three_stages_compute_the_gradient_of_the_whole_model(model, tmp_path):
    if "preset" not in model:
        pytest.importorskip("transformers")
        from tests.train.small_models import save_model

        sizes = {"num_hidden_layers": 3, "intermediate_size": 64, "num_key_value_heads": 2}
        save_model(tmp_path, model, tie_word_embeddings=False, **sizes)
    run = build(tmp_path, THREE_LAYERS if "preset" in model else 'name = "base"', swarm=SWARM)
    expected = opened(*run).gradients_on(Draw(run[0].id, b"a", 1), range(2))

    with pretend_gpu() if "gpu" in model else torch.enable_grad():
        learners = stages_of(*run, CUDA if " on " in model else CPU)
        assert pass_through(learners) == pytest.approx(math.log(256), 0.05)
        found = {name: one.cpu() for learner in learners for name, one in learner.engine.gradients().items()}

    assert found.keys() == expected.keys()
    for name in (name for name in found if found[name].ndim == 2):
        assert F.cosine_similarity(found[name].flatten(), expected[name].flatten(), 0) > 0.99, name
        assert float(found[name].norm()) == pytest.approx(float(expected[name].norm()), 0.03)
    for learner in learners:
        held = sum(one.numel() for one in learner.objective.model.parameters())
        assert held < 0.45 * run[0].parameters


def test_a_stage_applies_its_part_of_a_whole_models_update(tmp_path):
    run = build(tmp_path, THREE_LAYERS, swarm=SWARM)
    whole, learners = opened(*run), stages_of(*run)
    before, shares = (
        whole.stage_checksums(),
        [Contribution(compute(whole).payload, 9, 0), Contribution(b"\xff" * 9, 9, 0)],
    )

    for learner in (whole, *learners):
        learner.apply(1, shares)

    assert tuple(one.checksum() for one in learners) == whole.stage_checksums()
    assert not set(before) & set(whole.stage_checksums())


def test_activations_take_a_byte_each_and_keep_their_small_blocks():
    values = torch.randn(2, 32, 128) * torch.tensor([1e-4, 1e3]).view(2, 1, 1)
    body = wire.encode(wire.Carried(values, torch.arange(64).view(2, 32), 1.5))

    found = wire.decode(body, 32, 128, CPU)

    assert len(body) < 1.11 * values.numel() and found.loss == 1.5 and found.tokens[1, 0] == 32
    assert ((found.values - values).norm(dim=2) / values.norm(dim=2)).max() < 0.01


@pytest.mark.parametrize(
    ("values", "targets", "cause"),
    [
        (torch.full((1, 32, 32), math.nan), 0, "not finite"),
        (torch.full((1, 32, 32), math.inf), 0, "not finite"),
        (torch.full((1, 32, 32), 1e4), 0, "far out of range"),
        (torch.ones(1, 32, 33), 0, "shape"),
        (torch.ones(1, 33, 32), 0, "shape"),
        (torch.ones(65, 32, 32), 0, "shape"),
        (torch.ones(1, 32, 32), 256, "not this model's tokens"),
    ],
)
def test_a_stage_drops_activations_that_are_not_fit_to_use(values, targets, cause, tmp_path):
    last = stages_of(*build(tmp_path, THREE_LAYERS, swarm=SWARM))[2]
    usual = wire.encode(wire.Carried(torch.randn(1, 32, 32), torch.zeros(1, 32), 0.0))
    for _ in range(wire.LEAST_REMEMBERED):
        last.backward(usual, b"")
    last.engine.drop_gradients()

    with pytest.raises(FormatError, match=cause):
        last.backward(wire.encode(wire.Carried(values, torch.full(values.shape[:2], targets), 0.0)), b"")
    with pytest.raises(FormatError, match="cut short"):
        last.backward(usual[:-1], b"")
    assert not last.engine.gradients()


@pytest.mark.parametrize(
    ("model", "data", "cause"),
    [
        (MINI_LLAMA, 'path = "text.txt"', "too few for 3 stages"),
        (THREE_LAYERS, "private = true", "would not stay private"),
        (f'{THREE_LAYERS}\nfreeze = ["lm_head"]', 'path = "text.txt"', "train every weight"),
        ('name = "base"', 'path = "text.txt"', "are tied"),
    ],
)
def test_a_run_that_cannot_have_stages_is_refused_when_it_is_founded(model, data, cause, tmp_path):
    if "base" in model:
        pytest.importorskip("transformers")
        from tests.train.small_models import save_model

        save_model(tmp_path, "llama", num_hidden_layers=3)
    with pytest.raises(UserError, match=cause):
        build(tmp_path, model, data, swarm=SWARM)
