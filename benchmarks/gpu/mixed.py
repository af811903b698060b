"""Real node cores with real models on simulated links: GPU peers of each kind beside a CPU peer."""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path

import torch

from distro_swarm.core import jobs
from distro_swarm.node.worker.executor import Executor
from distro_swarm.optim.backend import kernels_for
from distro_swarm.protocol.reports import Notice
from distro_swarm.sim.machine import Machine
from distro_swarm.sim.world import World
from distro_swarm.train.compute.device import pick_device
from distro_swarm.train.compute.memory_modes import ROOMY, STREAMED, modes_on
from distro_swarm.train.learner import Learner

from .runs import found


class Trainer(Machine):
    def __init__(self, source, device, mode, world, *given):
        super().__init__(world, *given)
        for chunk in source.all_chunks():
            self.blobs.put_chunk(source.chunk(chunk))
        self.learner = Learner(world.manifest, self.blobs, device, mode=mode)
        self.executor = Executor(self.learner, self.blobs)

    def compute(self, job, tokens):
        update = self.learner.compute(job.sample_seed, job.slot, look_ahead=True, should_stop=lambda: False)
        return jobs.Trained(*update)


def swarm(device, rounds, model="preset = 'tiny'"):
    with tempfile.TemporaryDirectory() as folder:
        manifest, blobs = found(Path(folder), f"[run]\nrounds = {rounds}\n[model]\n{model}")
        world = World(0, manifest.rules)
        world.manifest = world.founder.sign(manifest)
        places = [
            (torch.device("cpu"), ROOMY),
            *((device, one) for one in (*modes_on(is_gpu=True), STREAMED)),
        ]
        peers = [world.add(kind=partial(Trainer, blobs, *place)) for place in places]
    peers[0].learner.load_weights(manifest.weights)
    before = peers[0].learner.held_out_loss()
    world.run(lambda: all(peer.has_finished for peer in peers))
    last = peers[0].log.recent_chain(manifest.rules)
    authors = {update.author for block in last for update in block.updates}
    notices = {report.kind for peer in peers for _, report in peer.reports if isinstance(report, Notice)}
    result = {
        "kernels": kernels_for(device).name,
        "rounds": last[-1].round,
        "peers": len(peers),
        "contributors": len(authors),
        "replicas_match": len({peer.learner.checksum() for peer in peers}) == 1
        and "repairing" not in notices,
        "loss_before": round(before, 3),
        "loss_after": round(peers[-1].learner.held_out_loss(), 3),
    }
    is_sound = result["replicas_match"] and len(authors) == len(peers) and result["loss_after"] < before
    return result | {"passed": is_sound}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=pick_device, default="auto")
    parser.add_argument("--rounds", type=int, default=30)
    args = parser.parse_args()
    print(json.dumps(swarm(args.device, args.rounds)))


if __name__ == "__main__":
    main()
