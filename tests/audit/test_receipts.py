"""A receipt passes on any device, and only for the samples that were trained on."""

import pytest
import torch

from distro_swarm.audit.examiner import CLEAR, SHORT_SHARE
from distro_swarm.ledger.evidence import Claim
from distro_swarm.protocol.errors import UserError
from distro_swarm.protocol.work import claimed_samples
from distro_swarm.train.compute import engine
from distro_swarm.train.compute.memory_modes import OFFLOADED, STREAMED
from distro_swarm.train.tasks.token_loss import IGNORED
from tests.devices import CUDA, pretend_gpu
from tests.train.runs import MINI_LLAMA, build, compute, opened, train

WORK = 'admission = "work"\ntoken_cap = 128'


def agreements(checker, author, seed=b"a", slot=1):
    claim = Claim(seed, seed, slot, None, 128, author.receipt)
    assert claimed_samples(claim.receipt) == [0, 1, 2, 3]
    return [checker.check_receipt(claim, sample) for sample in range(4)]


@pytest.mark.parametrize("way", ["bf16", "fp16", "gpu", "streamed", "lora"])
def test_an_honest_receipt_passes_on_another_device_and_on_later_weights(way, tmp_path, monkeypatch):
    if way == "lora":
        pytest.importorskip("peft")
        from tests.train.small_models import save_model

        save_model(tmp_path)
    model = 'name = "base"\nlora_rank = 2' if way == "lora" else MINI_LLAMA
    run = build(tmp_path, model, swarm=WORK, optimizer="lr = 0.003")  # sets how far the weights move
    checker = opened(*run)
    if way == "fp16":
        monkeypatch.setattr(engine, "compute_type", lambda *_, **__: torch.float16)
    with pretend_gpu() if way == "gpu" else torch.enable_grad():
        author = (
            opened(*run, CUDA)
            if way == "gpu"
            else opened(*run, mode=STREAMED if way == "streamed" else OFFLOADED)
        )
        compute(author)

    assert min(agreements(checker, author)) > 0.97
    train(checker, rounds=2)
    assert min(agreements(checker, author)) > CLEAR


def test_a_receipt_fails_if_it_is_copied_replayed_or_from_a_part_of_each_sample(tmp_path):
    run = build(tmp_path, swarm=WORK)
    checker, author = opened(*run), opened(*run)
    compute(author)
    assert max(agreements(checker, author, seed=b"copier") + agreements(checker, author, slot=2)) < 0.25

    loss = author.objective._loss
    author.objective._loss = lambda batch: loss(
        batch._replace(targets=batch.targets.index_fill(1, torch.arange(8, 32), IGNORED))
    )
    compute(author)

    assert sum(agreements(checker, author)) / 4 < SHORT_SHARE


def test_samples_that_stand_in_for_missing_ones_are_not_claimed(tmp_path, monkeypatch):
    author = opened(*build(tmp_path, swarm=WORK))
    compute(author)
    monkeypatch.setattr(author.objective._sampler._shards, "_load", lambda shard: None)

    assert compute(author, 2).tokens == 128 and claimed_samples(author.receipt) == []


@pytest.mark.parametrize(
    ("data", "swarm", "cause"),
    [
        ("private = true", "", "only for a language model on shared data"),
        ('path = "text.txt"', "invite_only = true", "contradict"),
        ('path = "text.txt"', "audits = false", "needs audits"),
        ('path = "text.txt"', "faults = 2", "counts no peers"),
    ],
)
def test_settings_that_do_not_go_with_admission_by_work_are_refused(data, swarm, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        build(tmp_path, data=data, swarm=f"{WORK}\n{swarm}")
