import math
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
import torch

from distro_swarm.optim import Contribution, NonFiniteGradient
from distro_swarm.protocol.errors import FormatError, UserError, VersionError
from distro_swarm.protocol.standing import Standing
from distro_swarm.train.data.sampling import Draw
from tests.train.runs import MINI_LLAMA, build, compute, opened, train


@pytest.fixture
def run(tmp_path):
    return build(tmp_path)


def test_two_learners_lower_the_loss_and_stay_identical(run):
    first, second = opened(*run), opened(*run)
    assert first.held_out_loss() == pytest.approx(math.log(256), abs=0.1)
    train(first, second, rounds=20)
    assert first.held_out_loss() < 4.5
    assert first.checksum() == second.checksum()


def test_accumulated_gradients_equal_those_of_one_batch(run, monkeypatch):
    learner, seen = opened(*run), {}

    def capture(grads, **_):
        seen.update({name: grad / 256 for name, grad in grads.items()})

    monkeypatch.setattr(learner.compressor, "compress", capture)
    update = compute(learner)
    loss, tokens = learner.objective.loss(learner.objective.batch(Draw(run[0].id, b"a", 1), range(8)))
    (loss / tokens).backward()
    assert (update.tokens, update.loss) == (256, pytest.approx(loss.item() / 256))
    torch.testing.assert_close(seen, {name: parameter.grad for name, parameter in learner.parameters.items()})


def test_a_peer_that_is_out_of_time_sends_what_it_has(run):
    assert opened(*run).compute(b"a", 1, look_ahead=False, should_stop=lambda: True).tokens == 32


def test_an_update_never_claims_more_than_the_token_cap(tmp_path):
    assert compute(opened(*build(tmp_path, swarm="token_cap = 40"))).tokens == 40  # of two samples of 32


def test_an_extension_stretches_the_schedule(run):
    def flat(learner):
        return torch.nn.utils.parameters_to_vector(learner.weights.values())

    plain, extended = opened(*run), opened(*run)
    update, start = compute(plain), flat(plain)
    extended.rounds = 2 * plain.rounds

    for learner in (plain, extended):
        learner.apply(plain.rounds, [Contribution(update.payload, update.tokens, 0)])

    last_step, later_step = ((flat(one) - start).norm() for one in (plain, extended))
    assert later_step > 5 * last_step


def test_looking_ahead_changes_the_gradient_but_never_the_weights(run):
    ahead, plain = opened(*run), opened(*run)
    before = ahead.checksum()
    assert compute(ahead) == compute(plain)
    assert compute(ahead, 2, look_ahead=True).loss < compute(plain, 2).loss
    assert ahead.checksum() == before
    assert ahead.held_out_loss() == plain.held_out_loss()


def test_snapshots_and_saved_weights_bring_back_the_same_bits(run):
    learner = opened(*run)
    snapshot, start = learner.snapshot(), learner.checksum()
    train(learner, rounds=1)
    saved, end = learner.save_weights(run[1]), learner.checksum()
    learner.restore(snapshot)
    assert learner.checksum() == start != end
    learner.load_weights(saved)
    assert learner.checksum() == end


def test_saved_momentum_resumes_and_a_damaged_file_is_ignored(run, tmp_path):
    first, resumed, damaged = opened(*run), opened(*run), opened(*run)
    path = tmp_path / "momentum"
    compute(first)
    first.save_momentum(path)
    resumed.load_momentum(path)
    path.write_bytes(path.read_bytes()[:-4] + b"\xff" * 4)
    damaged.load_momentum(path)
    resumed.micro_batches.size = first.micro_batches.size  # so that both sum in the same order
    assert compute(resumed, 2).payload == compute(first, 2).payload
    assert compute(damaged, 2).payload == compute(opened(*run), 2).payload


def test_the_momentum_of_another_run_is_ignored(run, tmp_path):
    other, learner = opened(*build(tmp_path / "other")), opened(*run)
    compute(other)
    other.save_momentum(tmp_path / "momentum")
    learner.load_momentum(tmp_path / "momentum")
    assert compute(learner, 2).payload == compute(opened(*run), 2).payload


def fail_above(learner, samples, error):
    """Makes larger batches fail in the middle of the backward pass, as a full GPU does."""

    def fail(gradient):
        raise error

    def watch(module, inputs, output):
        if len(output) > samples:
            output.register_hook(fail) if output.requires_grad else fail(None)

    learner.objective.model.model.layers[0].register_forward_hook(watch)


@pytest.mark.parametrize(
    "error",
    [
        torch.cuda.OutOfMemoryError("CUDA"),
        RuntimeError("MPS backend out of memory"),
        RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes."),
        MemoryError(),
    ],
)
def test_out_of_memory_shrinks_the_micro_batch_and_loses_nothing(run, error):
    cramped, roomy = opened(*run), opened(*run)
    fail_above(cramped, 1, error)
    roomy.micro_batches.most = 1
    assert [compute(cramped, slot) for slot in (1, 2)] == [compute(roomy, slot) for slot in (1, 2)]
    assert cramped.micro_batches.size == 1
    assert cramped.held_out_loss() is None


def test_no_room_for_one_sample_is_explained_and_other_errors_pass(run, monkeypatch):
    monkeypatch.setattr("distro_swarm.train.learner.RETRY_SECONDS", 0)
    cramped, broken = opened(*run), opened(*run)
    fail_above(cramped, 0, MemoryError())
    fail_above(broken, 0, RuntimeError("a bug"))
    with pytest.raises(UserError, match="too little free memory"):
        compute(cramped)
    with pytest.raises(RuntimeError, match="a bug"):
        compute(broken)


@pytest.mark.parametrize("where", ["loss", "gradient"])
def test_a_non_finite_round_leaves_the_momentum_clean(run, where):
    struck, healthy = opened(*run), opened(*run)
    assert compute(struck) == compute(healthy)
    head = struck.objective.model.lm_head
    if where == "loss":
        hook = head.register_forward_hook(lambda module, inputs, output: output * math.nan)
    else:
        hook = head.weight.register_hook(lambda gradient: gradient * math.inf)
    with pytest.raises(NonFiniteGradient):
        compute(struck, 2)
    hook.remove()
    assert compute(struck, 3) == compute(healthy, 3)


def test_frozen_weights_come_from_the_swarm_and_stay_as_they_are(tmp_path):
    run = build(tmp_path, MINI_LLAMA + '\nfreeze = ["embed_tokens", "layers.*.mlp"]')
    first, second = opened(*run), opened(*run)
    train(first, rounds=2)
    assert not any("embed" in name or "mlp" in name for name in first.weights)
    assert torch.equal(*(each.objective.model.model.embed_tokens.weight for each in (first, second)))


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        ("", 'path = "absent"', "There is no file or folder"),
        ("", 'path = "hollow"', "holds no files"),
        ("", 'path = "blank.txt"', "nothing to train on"),
        ("", 'path = "short.txt"', "a sample takes 33"),
        ("", 'path = "text.txt"\nheld_out = "blank.txt"', "held-out data .* is empty"),
        ('freeze = "encoder"', 'path = "text.txt"', "freeze names 'encoder'"),
        ('freeze = "*"', 'path = "text.txt"', "every parameter is frozen"),
        ('weights = "hollow"', 'path = "text.txt"', "there are no weights at"),
        ('weights = "text.txt"', 'path = "text.txt"', "does not fit this model"),
        ("vocabulary = 1000", "private = true", "tokenizer is learned from the run's text"),
    ],
)
def test_a_run_that_cannot_be_built_says_why(tmp_path, model, data, message):
    (tmp_path / "hollow").mkdir()
    (tmp_path / "blank.txt").write_text("\n \n")
    (tmp_path / "short.txt").write_text("Too short.")
    with pytest.raises(UserError, match=message):
        build(tmp_path, f"{MINI_LLAMA}\n{model}", data)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        (lambda task: task.update(version=3), VersionError),
        (lambda task: task["model"]["shape"].update(kv_heads=4), FormatError),
        (lambda task: task.update(command="ls"), FormatError),
        (lambda task: task["model"]["shape"].update(width=32_768, layers=256), FormatError),
        (lambda task: task["model"]["shape"].update(width=16), FormatError),
        (lambda task: task["assets"].update(tokenizer=bytes(32)), FormatError),
        (lambda task: task.update(extent={"items": 9, "per_shard": 1}), FormatError),
        (
            lambda task: task.update(
                model={"kind": "plugin", "entry_point": "a", "package": "a; rm -r x", "settings": {}}
            ),
            FormatError,
        ),
    ],
)
def test_a_manifest_that_does_not_add_up_is_refused(run, change, error):
    manifest, blobs = run
    change(manifest.task)
    with pytest.raises(error):
        opened(msgspec.structs.replace(manifest), blobs)


def test_the_byte_level_llama_needs_no_extra_and_no_compiler(tmp_path):
    code = f"""
import pathlib, sys
from distro_swarm.train.compute.memory_modes import STREAMED
from tests.train.runs import build, opened, train
run = build(pathlib.Path({str(tmp_path)!r}))
train(opened(*run, mode=STREAMED), rounds=1)
learner = opened(*run)
train(learner, rounds=1)
learner.generate("a", 2)
learner.export({str(tmp_path / "out")!r})
heavy = {{"transformers", "tokenizers", "diffusers", "peft", "pyarrow", "PIL", "torch._dynamo"}}
print(*heavy & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2]) == b"\n"


def test_a_rollback_resets_the_momentum_once_and_a_restart_keeps_what_came_after(run, tmp_path):
    def momentum(learner):
        return float(learner.compressor.state_dict()["momentum"].norm())

    learner, rolled_back = opened(*run), Standing(rolled_back_at=7)
    compute(learner)
    learner.save_momentum(before := tmp_path / "before")
    learner.prepare(rolled_back, None, None)
    assert momentum(learner) == 0
    compute(learner)
    learner.prepare(rolled_back, None, None)
    learner.save_momentum(after := tmp_path / "after")
    for path, wanted in ((before, 0), (after, momentum(learner))):
        (restarted := opened(*run)).load_momentum(path)
        restarted.prepare(rolled_back, None, None)
        assert momentum(restarted) == wanted and momentum(learner) > 0
