"""A peer shares its device with other programs."""

import pytest
import torch

from distro_swarm.node.worker import memory_manager
from distro_swarm.node.worker.memory_manager import MemoryManager
from distro_swarm.protocol.errors import UserError
from distro_swarm.train import learner as learner_module
from distro_swarm.train.compute import memory as memory_module
from distro_swarm.train.compute.memory import DeviceMemory, total_memory
from tests.devices import CUDA, pretend_gpu
from tests.train.runs import CPU, build, compute, opened

MB = 10**6
WIDE = 'preset = "tiny"\nlayers = 2\nwidth = 256\nfeed_forward = 768\ncontext = 8'  # 1.8M parameters


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(learner_module, "RETRY_SECONDS", 0)
    monkeypatch.setattr(memory_manager, "CALM_BATCHES", 1)
    monkeypatch.setattr(memory_manager, "return_freed_tensors", lambda: None)
    monkeypatch.setattr(memory_module, "LEFT_ON_CARD", 0)


class Peer:
    def __init__(self, run, device, limit=None, applies_on_cpu=False):
        self.memory, self.notices = DeviceMemory(device, limit), []
        self.manager = MemoryManager(run[0], self.memory, self.notices.append, applies_on_cpu=applies_on_cpu)
        self.learner = self.manager.open(lambda one: opened(*run, device, mode=one, memory=self.memory))

    def train(self):
        return self.manager.train(self.learner, lambda: compute(self.learner, look_ahead=True))


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return build(tmp_path_factory.mktemp("run"), WIDE, swarm="token_cap = 8", optimizer="whiten = false")


def test_one_passing_lack_of_memory_costs_nothing(tmp_path):
    run = build(tmp_path, swarm="token_cap = 32")
    with pretend_gpu() as gpu:
        expected, before = Peer(run, CUDA).train(), gpu.allocations
        Peer(run, CUDA).train()
        count = gpu.allocations - before
        for failing in (count // 3, count // 2, count - 60):
            gpu.failing = {gpu.allocations + failing}
            peer = Peer(run, CUDA)
            assert peer.train() == expected and peer.learner.memory_failures == 1
            assert peer.learner.mode.name == "roomy"


def test_a_game_makes_a_peer_step_down_then_wait_and_step_up_afterwards(wide, monkeypatch):
    monkeypatch.setattr("distro_swarm.optim.momentum.LEAST_GPU_GROUP", 1)
    monkeypatch.setattr("distro_swarm.optim.momentum.ENTRIES_AT_ONCE", 1 << 12)
    with pretend_gpu(capacity=100 * MB) as gpu:
        peer = Peer(wide, CUDA)
        state = peer.learner.checksum()
        assert peer.train() and peer.learner.mode.name == "roomy"
        gpu.taken_by_others = 70 * MB
        assert peer.train() and peer.learner.mode.is_lean
        gpu.taken_by_others = 95 * MB
        assert peer.train() is None and peer.learner.mode.name == "offloaded"
        gpu.taken_by_others = 0
        assert peer.train() and peer.train() and peer.learner.mode.name == "roomy"
        assert peer.learner.checksum() == state and not peer.learner.engine.is_checkpointing
    assert "free again" in peer.notices[-1].message


def test_the_first_mode_goes_by_free_memory_and_by_the_self_test(wide):
    with pretend_gpu(capacity=100 * MB) as gpu:
        assert Peer(wide, CUDA, applies_on_cpu=True).learner.mode.name == "split"
        gpu.taken_by_others = 75 * MB
        assert Peer(wide, CUDA).learner.mode.name == "compact"


def test_a_model_that_would_not_fit_an_empty_card_is_refused(wide):
    with pretend_gpu(capacity=6 * MB), pytest.raises(UserError, match="too little free memory"):
        Peer(wide, CUDA).train()


@pytest.mark.parametrize(("megabytes", "is_checkpointing"), [(14, False), (3, True)])
def test_batches_are_sized_without_running_out_of_memory(tmp_path, megabytes, is_checkpointing):
    model = 'preset = "tiny"\nlayers = 4\nwidth = 16\nfeed_forward = 256\ncontext = 256'
    run = build(tmp_path, model, swarm="token_cap = 4096")
    with pretend_gpu(capacity=megabytes * MB):
        learner = opened(*run, CUDA)
        learner.compressor.compress = lambda grads, **_: b""
        compute(learner)
        assert learner.memory_failures == 0 and learner.engine.is_checkpointing == is_checkpointing
        assert 1 + (not is_checkpointing) <= learner.micro_batches.size < 16


def test_a_cpu_keeps_using_less_until_it_is_under_its_limit(tmp_path, monkeypatch):
    run, held = build(tmp_path), [10**8]
    monkeypatch.setattr(DeviceMemory, "held", lambda _: held[0])
    peer = Peer(run, CPU, limit=10**9)
    peer.train(), peer.train()
    assert peer.learner.micro_batches.size == 8

    held[0], seen = 2 * 10**9, []
    with pytest.raises(UserError, match=r"2\.00 GB of memory, even one sample at a time"):
        for _ in range(9):
            peer.train()
            seen.append((peer.learner.micro_batches.size, peer.learner.mode.name))
    assert seen[-1] == (1, "offloaded") and peer.learner.engine.is_checkpointing


def test_an_old_peak_is_not_held_against_a_cpu(tmp_path, monkeypatch):
    run, held = build(tmp_path), [2 * 10**9]
    monkeypatch.setattr(DeviceMemory, "held", lambda _: held[0])
    peer = Peer(run, CPU, limit=10**9)
    peer.train()
    held[0] = 10**8
    for _ in range(5):
        peer.train()
    assert peer.learner.micro_batches.size == 8 and not peer.learner.engine.is_checkpointing


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/a/b/c", {"a/b/c/memory.max": "max", "a/b/memory.max": "7000", "a/memory.max": "9000"}),
        ("5:cpu,memory:/a/b", {"memory/a/b/memory.limit_in_bytes": "7000", "memory.max": "1"}),
        ("0::/", {"memory.max": "7000"}),
    ],
)
def test_a_limit_on_any_enclosing_control_group_counts(tmp_path, monkeypatch, line, files):
    for name, text in {"own": f"3:pids:/x\n{line}", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory_module, "OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(memory_module, "GROUP_ROOT", tmp_path)
    assert total_memory(CPU) == 7000


def test_a_mac_budgets_only_what_its_gpu_may_use(monkeypatch):
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 11 * MB)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: MB)
    assert DeviceMemory(torch.device("mps")).room() == 11 * MB
