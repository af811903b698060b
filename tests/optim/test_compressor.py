import pytest
import torch
import torch.nn.functional as F

from distro_swarm import UserError
from distro_swarm.optim import (
    Compressor,
    Contribution,
    Layout,
    NonFiniteGradient,
    Recipe,
    apply_round,
    damping,
    plain,
    whitening,
)
from tests.devices import NO_GPU
from tests.optim.samples import SHAPES, flat, layout_of, tensors


def momentum_of(compressor):
    return compressor.state_dict()["momentum"].clone()


@pytest.mark.parametrize("whiten", [True, False])
def test_an_embeddings_few_used_rows_do_not_take_the_payload(device, whiten):
    shapes = {"embedding": (4096, 64), "hidden": (1024, 64)}
    layout, grads = layout_of(shapes, whiten=whiten), tensors("gradient", device, shapes)
    grads["embedding"][20:] = 0
    entries = layout.code.decode(Compressor(layout, device).compress(grads), device)
    assert len(entries) > 0.9 * layout.code.count
    assert 0 < (entries // 2 < layout.regions[0].end).float().mean() < 0.3


@pytest.mark.parametrize("factor", [2.0**-40, 2.0**40])
def test_the_size_of_a_gradient_does_not_matter(device, factor):
    grads = tensors("gradient", device)
    scaled = {name: grad * factor for name, grad in grads.items()}
    assert Compressor(layout_of(), device).compress(scaled) == Compressor(layout_of(), device).compress(grads)


def test_a_callers_autocast_changes_nothing():
    expected = Compressor(layout_of(), "cpu").compress(tensors("gradient"))
    with torch.autocast("cpu"):
        assert Compressor(layout_of(), "cpu").compress(tensors("gradient")) == expected


def test_ties_do_not_overfill_a_selection():
    chosen = plain.largest(torch.tensor([1.0, 2.0, 1.0, 1.0, 0.0, 3.0]).numpy(), 3).tolist()
    assert len(chosen) == 3 and {1, 5} < set(chosen) and 4 not in chosen


@pytest.mark.parametrize("settings", [{}, {"whiten": False}, {"stateless": True}])
def test_steps_go_downhill_in_every_shape(quick_device, settings):
    device = quick_device
    layout = layout_of(compression=30, weight_decay=0, **settings)
    compressor, target = Compressor(layout, device), tensors("target", device)
    weights = {name: torch.zeros_like(tensor) for name, tensor in target.items()}
    for round in range(1, 41):
        payload = compressor.compress({name: weights[name] - target[name] for name in weights})
        apply_round(layout, weights, [Contribution(payload, 1, 0)], 2 * layout.recipe.rate(round, 40))
    for name in SHAPES.keys() - {"empty", "scalar"}:
        assert (weights[name] - target[name]).norm() < 0.7 * target[name].norm(), name


@pytest.mark.parametrize("shape", [(), (1,), (2,), (65,), (13, 5)])
@pytest.mark.parametrize("stateless", [False, True])
def test_a_weight_that_is_alone_in_its_run_moves_at_about_the_rate(shape, stateless):
    shapes = {"matrix": (256, 64), "small": shape}
    layout, slope = layout_of(shapes, weight_decay=0, stateless=stateless), tensors("slope", shapes=shapes)
    slope["small"] = torch.ones(shape)
    compressor, weights = Compressor(layout, "cpu"), {name: torch.zeros(one) for name, one in shapes.items()}
    for _ in range(80):
        apply_round(layout, weights, [Contribution(compressor.compress(slope), 1, 0)], 0.01)
    assert 0.15 < -weights["small"].flatten()[-1] / (80 * 0.01) < 3


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, 1e30])
def test_a_bad_gradient_leaves_the_state_alone(device, poison):
    compressor, grads = Compressor(layout_of(), device), tensors("gradient", device)
    compressor.compress(grads)
    before = flat(compressor.state_dict())
    grads["wide"][-1, -1] = poison
    with pytest.raises(NonFiniteGradient, match="wide"):
        compressor.compress(grads)
    assert flat(compressor.state_dict()).equal(before)


def test_zero_and_missing_gradients_move_nothing(device):
    layout, weights = layout_of(weight_decay=0), tensors("weights", device)
    compressor = Compressor(layout, device)
    nothing = compressor.compress({"tall": torch.zeros(200, 70, device=device)})
    only_wide = compressor.compress({"wide": tensors("gradient", device)["wide"]})
    apply_round(layout, weights, [Contribution(nothing, 1, 0), Contribution(only_wide, 1, 0)], 0.01)
    assert [name for name, old in tensors("weights", device).items() if not old.equal(weights[name])] == [
        "wide"
    ]


def test_put_back_restores_what_was_sent_once(device):
    shapes = {"matrix": (128, 64)}
    compressor = Compressor(layout_of(shapes, whiten=False), device)
    grad = whole = tensors("gradient", device, shapes)["matrix"].sign()  # already balanced, at RMS 1
    payload = compressor.compress({"matrix": grad})
    assert momentum_of(compressor).norm() < 0.99 * whole.norm()
    for returned in (payload, payload, b"never sent"):
        compressor.put_back(returned)
        torch.testing.assert_close(momentum_of(compressor), whole)


def test_look_ahead_goes_downhill_on_a_copy(device):
    compressor = Compressor(layout_of(whiten=False), device)
    weights, grads, ahead = (tensors(label, device) for label in ("weights", "gradient", "junk"))
    compressor.look_ahead(weights, ahead, 0.01)
    assert flat(ahead).equal(flat(weights))
    compressor.compress(grads)
    compressor.look_ahead(weights, ahead, 0.01)
    assert flat(weights).equal(flat(tensors("weights")))
    for name in ("tall", "wide", "conv", "vector"):
        assert F.cosine_similarity((weights[name] - ahead[name]).flatten(), grads[name].flatten(), 0) > 0.9


def test_saved_state_resumes_and_the_stateless_variant_has_no_momentum(device):
    first, second = (Compressor(layout_of(), device) for _ in range(2))
    first.compress(tensors("old", device))
    second.load_state_dict({name: tensor.cpu() for name, tensor in first.state_dict().items()})
    assert second.compress(tensors("new", device)) == first.compress(tensors("new", device))
    stateless = Compressor(layout_of(stateless=True), device)
    assert momentum_of(stateless).numel() == 0
    with pytest.raises(ValueError, match="another model or recipe"):
        stateless.load_state_dict(first.state_dict())


def test_whitening_levels_singular_values_block_by_block(device, monkeypatch):
    monkeypatch.setattr(whitening, "MAX_BLOCK", 32)
    torch.manual_seed(0)
    skewed = torch.randn(200, 60) * torch.logspace(0, -2, 30).repeat(2)
    whitened = whitening.whiten((skewed / skewed.norm()).to(device)[None])[0].cpu()
    for before, after in zip(skewed.split(30, 1), whitened.split(30, 1), strict=True):
        left, _, right = torch.linalg.svd(before, full_matrices=False)
        assert torch.linalg.matrix_norm(after - left @ right, 2) < 0.35


def test_damping_shrinks_only_the_steepest_directions(device):
    torch.manual_seed(0)
    left, right = (torch.linalg.qr(torch.randn(lines, 60)).Q for lines in (200, 60))
    sizes = torch.cat([torch.linspace(0.5, 0.2, 8), torch.full((52,), 0.005)])
    steep = ((left * sizes) @ right.T).to(device)
    damped = damping.damp(steep[None], steep.square().sum(1)[None])[0].cpu()
    sizes[:8] *= 0.3
    torch.testing.assert_close(damped, (left * sizes) @ right.T, atol=1e-3, rtol=0)


@pytest.mark.parametrize("factor", [2.0**-40, 1, 2.0**40])
def test_damping_keeps_the_direction_of_a_gradient_with_one_line(device, factor):
    grad = torch.zeros(64, 64, device=device)
    grad[5] = factor
    compressor = Compressor(Layout({"matrix": (64, 64)}, Recipe.finetuning(100)), device)
    compressor.compress({"matrix": grad})
    assert momentum_of(compressor).count_nonzero() == 64 and momentum_of(compressor)[5].mean() > 0
    assert grad[5].eq(factor).all()


def test_fine_tuning_sends_what_a_steep_direction_would_drown(device):
    shapes = {"matrix": (512, 64)}
    rest, other = (tensors(label, device, shapes)["matrix"] for label in ("rest", "steep"))
    grad = rest + 4 * other[:, 0].sign().outer(other[0])

    def agreement(recipe):
        layout, weights = Layout(shapes, recipe), {"matrix": torch.zeros_like(grad)}
        payload = Compressor(layout, device).compress({"matrix": grad})
        apply_round(layout, weights, [Contribution(payload, 1, 0)], 0.01)
        return F.cosine_similarity(-weights["matrix"].flatten(), rest.flatten(), 0)

    assert agreement(Recipe.finetuning(50)) > 1.25 * agreement(Recipe.pretraining(50, whiten=False)) > 0


@NO_GPU
@pytest.mark.parametrize("recipe", [Recipe.pretraining(200), Recipe.finetuning(200)])
def test_cuda_waits_no_more_often_for_more_tensors(recwarn, recipe):
    def waits(tensor_count):
        shapes = {str(n): (128, 64) for n in range(tensor_count)}
        layout, weights = Layout(shapes, recipe), tensors("weights", "cuda", shapes)
        compressor = Compressor(layout, "cuda")
        recwarn.clear()
        torch.cuda.set_sync_debug_mode("warn")
        try:
            apply_round(layout, weights, [Contribution(compressor.compress(weights), 1, 0)], 0.01)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return len(recwarn)

    assert waits(200) < waits(2) + 20


def test_models_that_cannot_be_compressed_are_refused():
    with pytest.raises(UserError, match="too few"):
        layout_of({"bias": (100,)})
    with pytest.raises(UserError, match="no parameters"):
        layout_of({"empty": (0, 3)})
