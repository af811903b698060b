"""A bootstrap works out a checkpoint of a large model in little memory, and a trainer checks it.

The bootstrap's node runs in a process of its own, on a home whose log holds the rounds. Where it can, as
root on Linux with version 1 of cgroups, it limits that process's memory, the system's file cache included.
"""

import argparse
import os
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
import torch

from distro_swarm.core import jobs
from distro_swarm.ledger.chain import block_at, extend, genesis
from distro_swarm.ledger.tree import Switch
from distro_swarm.optim import Layout, Recipe, apply_round
from distro_swarm.protocol.identity import Identity
from distro_swarm.protocol.manifest import Manifest, Rules
from distro_swarm.protocol.origin import Noise, Origin, TensorOrigin
from distro_swarm.protocol.records import Seal, Update, piece_hashes
from distro_swarm.store.blobs import name_of
from distro_swarm.store.home import Home
from distro_swarm.train.llama import PRESETS, Llama
from distro_swarm.train.origins import recreated
from distro_swarm.train.runfile.rules import updates_between_checkpoints
from distro_swarm.train.shapes_only import shapes_only
from distro_swarm.train.spec import LoopSpec, TaskSpec
from distro_swarm.train.tensorfile import decode_tensors, encode_header, encode_tensors
from tests.harness import Swarm, until

CGROUPS = Path("/sys/fs/cgroup/memory")


def random_payload(code, basis):
    """Valid, and as full as a real one, whose positions are also spread nearly evenly."""
    positions = torch.randint(code.universe, (code.count,)).unique()
    entries = 2 * positions + torch.randint(2, positions.shape)
    return code.encode(basis, entries[: len(entries) - code.surplus(entries)])


def found(home, layout, rules):
    shapes = {region.name: region.shape for region in layout.regions}
    tensors = tuple(
        TensorOrigin(name, "F32", shape, Noise(os.urandom(32), 1e-4)) for name, shape in shapes.items()
    )
    size = (
        len(encode_header((name, torch.float32, shape) for name, shape in shapes.items()))
        + 4 * layout.parameters
    )
    weights = home.blobs.put(recreated(Origin(bytes(32), tensors), size, None))
    task, sizes = TaskSpec(LoopSpec()).to_wire(), (layout.parameters, layout.payload_bytes)
    manifest = Manifest(
        "replay", os.urandom(32), rules, task, layout.recipe.to_wire(), *sizes, weights, (), ()
    )
    home.adopt(home.run_key().sign(manifest))


def fill_log(home, layout, peers):
    """Up to the first checkpoint. A payload is used again in later rounds, in a file of its own."""
    manifest, authors, blank = home.manifest, [Identity() for _ in range(peers)], bytes(32)
    payloads = [random_payload(layout.code, number) for number in range(peers)]
    block = block_at(genesis(manifest))
    while block.round == 0 or not block.is_checkpointed(manifest.rules):
        updates = []
        for author, payload in zip(authors, payloads, strict=True):
            fields = (1, 1.0, blank, genesis(manifest).id, len(payload), piece_hashes(payload))
            updates.append(author.sign(Update(manifest.id, block.id, block.round + 1, *fields)))
            home.log.put_update(updates[-1], payload)
        updates.sort(key=lambda update: update.id)
        seal = authors[0].sign(Seal(block.id, tuple(update.id for update in updates)))
        parent, block = block, extend(block, seal, updates, manifest.rules)
        home.log.follow(Switch(parent, [], [block], "benchmark"), ())
    return block.round


def trainers_checkpoint(home, layout, rounds):
    manifest, weights = home.manifest, {region.name: torch.empty(region.shape) for region in layout.regions}
    decode_tensors(home.blobs.stream(manifest.weights), weights)
    block = block_at(genesis(manifest))
    for _ in range(rounds):
        block, job = jobs.next_round(block, home.log, manifest.rules, 0)
        apply_round(layout, weights, list(job.shares), layout.recipe.rate(job.round, job.rounds))
    return name_of(encode_tensors(weights))


@contextmanager
def memory_group(limit):
    """A new group inside this process's own, or None."""
    lines = Path("/proc/self/cgroup").read_text().splitlines() if CGROUPS.exists() else []
    own = next((line.split(":")[2] for line in lines if ":memory:" in line), "")
    parent = CGROUPS / own.lstrip("/") if (CGROUPS / own.lstrip("/")).exists() else CGROUPS
    if not (own and os.access(parent, os.W_OK)):
        yield None
        return
    (group := parent / f"replay-{os.getpid()}").mkdir()
    try:
        (group / "memory.limit_in_bytes").write_text(str(limit))
        yield group
    finally:
        until(lambda: not (group / "cgroup.procs").read_text(), "the node's end")
        group.rmdir()


def drop_from_cache(folder):
    """Or the node would read pages that are charged to this process."""
    os.sync()
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", choices=PRESETS, default="llama-1.2b")
    parser.add_argument("--peers", type=int, default=32)
    parser.add_argument("--memory", type=float, default=2e9, help="bytes")
    args = parser.parse_args()
    with shapes_only():
        shapes = {name: tuple(one.shape) for name, one in Llama(PRESETS[args.preset]).named_parameters()}
    layout = Layout(shapes, Recipe.pretraining())
    between = updates_between_checkpoints(layout.parameters, layout.payload_bytes)
    with (
        tempfile.TemporaryDirectory() as folder,
        memory_group(int(args.memory)) as group,
        Swarm(folder) as swarm,
    ):
        with closing(Home(Path(folder, "host"))) as home:
            found(home, layout, Rules(1_000, 60.0, 1, 12.0, 150.0, checkpoint_updates=between))
            rounds = fill_log(home, layout, args.peers)
        if group:
            drop_from_cache(home.folder)
        host = swarm.host(None, env={"OMP_NUM_THREADS": "1"})
        if group:
            (group / "cgroup.procs").write_text(str(host.pid))
        began, most = host.wait_for("listening") and time.monotonic(), [0]

        def is_written():
            infos = [one.memory_info() for one in host.family()]
            most[0] = max(most[0], sum(info.rss - getattr(info, "shared", 0) for info in infos))
            return len(list(home.folder.glob("checkpoints/*.bin"))) > 1

        until(is_written, host.story, 3_600)
        seconds, cpu = time.monotonic() - began, sum(psutil.Process(host.pid).cpu_times()[:2])
        host.kill()
        with closing(Home(home.folder, writing=False)) as home:
            written = home.log.checkpoints()[-1].checkpoint.weights
            assert written == trainers_checkpoint(home, layout, rounds), "the trainer's checkpoint differs"
    limit = f"limited to {args.memory / 1e9:g} GB" if group else "not limited"
    print(
        f"{rounds} rounds of {args.peers} updates in {seconds:.1f} s, {seconds / rounds:.2f} s each, "
        f"on one thread ({cpu:.0f} CPU-seconds since its start). Memory was {limit}, and the node "
        f"allocated at most {most[0] / 1e9:.2f} GB. Its checkpoint has the trainer's hash."
    )


if __name__ == "__main__":
    main()
