"""A real swarm's held-out loss against tuned dense AdamW, from the same weights and on as many tokens."""

import argparse
import tempfile

from benchmarks.optimizer.baselines import adamw
from benchmarks.optimizer.problems import Problem, Setting
from distro_swarm.node.replay import open_newest
from distro_swarm.train.data.sampling import Draw
from tests.harness import Swarm

PEERS = 4


class SameRun(Problem):
    """The swarm's own first weights, data and held-out set."""

    def __init__(self, learner, tokens):
        manifest = learner.manifest
        learner.load_weights(manifest.weights)
        self._learner, self.model, self.parameters = (
            learner,
            learner.objective.model,
            dict(learner.parameters),
        )
        self.setting = Setting(PEERS, 0, learner.objective.sample_tokens, manifest.rules.rounds)
        self._samples = -(-tokens // self.setting.context)

    def gradients(self, round, peers):
        objective, rounds = self._learner.objective, self.setting.rounds
        count = self._samples * round // rounds - self._samples * (round - 1) // rounds
        self.model.zero_grad()
        loss, tokens = objective.loss(objective.batch(Draw(bytes(32), bytes(32), round), range(count)))
        (loss / tokens).backward()
        return {name: parameter.grad for name, parameter in self.parameters.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=500)
    parser.add_argument("--lr", type=float, nargs="+", default=[1e-3, 1.5e-3, 2.5e-3], help="AdamW's search")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Swarm(folder) as swarm:
        host = swarm.host(
            f'[run]\nrounds = {args.rounds}\n[model]\npreset = "tiny"\n[swarm]\nmin_peers = {PEERS}\n'
        )
        peers = [swarm.peer(f"peer{number}", host.address) for number in range(PEERS)]
        assert len({peer.finish(timeout=3600) for peer in peers}) == 1
        last, (learner, _) = peers[0].chain()[args.rounds], open_newest(host.home)
        ratio = 2 * learner.manifest.parameters / max(sent["bytes"] for sent in peers[0].events("published"))
        ours = learner.evaluate(4096).loss
        print(f"swarm: {ours:.4f} at {ratio:.0f}x, {last['tokens']:,} tokens in {last['updates']:,} updates")
        losses = []
        for lr in args.lr:
            adamw(SameRun(learner, last["tokens"]), lr)
            losses.append(learner.evaluate(4096).loss)
            print(f"AdamW at lr {lr}: {losses[-1]:.4f}", flush=True)
        print(f"swarm / best AdamW: {ours / min(losses):.4f}")


if __name__ == "__main__":
    main()
