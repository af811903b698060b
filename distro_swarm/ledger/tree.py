"""The recent part of the head chain, and the branches that compete with it."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from ..protocol.manifest import Rules
from .chain import Block
from .changes import in_force


def window(rules: Rules) -> int:
    """How many rounds stay in memory. A deeper fork is joined through a checkpoint."""
    return 2 * (rules.checkpoint_every + rules.staleness)


@dataclass(frozen=True)
class Switch:
    """A change of head: keep the chain up to `start`, or start afresh there, and append `added`."""

    start: Block
    undone: list[Block]
    added: list[Block]
    reason: str


class Tree:
    def __init__(self, rules: Rules, chain: Iterable[Block]) -> None:
        self._rules = rules
        self.chain = deque(chain)  # oldest first; each has the ancestors needed to extend it
        self.blocks = {block.id: block for block in self.chain}
        self.branches: dict[Block, float] = {}  # blocks off the head chain, with when each was first seen

    @property
    def head(self) -> Block:
        return self.chain[-1]

    def add(self, block: Block, seen: float) -> Block:
        if block.id not in self.blocks:
            self.blocks[block.id] = block
            self.branches[block] = seen
        return self.blocks[block.id]

    def path_to(self, tip: Block) -> tuple[Block, list[Block]]:
        """Where `tip`'s branch leaves the head chain (or its checkpoint), and its blocks after that."""
        path = []
        while tip in self.branches and tip.parent is not None and tip.origin is None:
            path.append(tip)
            tip = tip.parent
        return tip, path[::-1]

    def above(self, start: Block) -> list[Block]:
        """The head chain's blocks that a switch to a branch from `start` would undo, newest first."""
        count = len(self.chain) if start in self.branches else self.head.round - start.round
        return list(self.head.ancestry(count))

    def switch(self, tip: Block, reason: str, now: float) -> Switch:
        start, added = self.path_to(tip)
        undone = self.above(start)
        if start in self.branches:
            self.blocks = {block.id: block for block in (start, *added)}
            self.chain, self.branches = deque([start]), {}
        else:
            for _ in undone:
                self.branches[self.chain.pop()] = now
        for block in added:
            self.branches.pop(block, None)
            self.chain.append(block)
        return Switch(start, undone, added, reason)

    def prune(self, *, floor: int, seen_before: float, pinned: Iterable[Block]) -> None:
        """Drops rounds before `floor` or the window, and branches that have not grown lately."""
        most = window(in_force(self.head.standing, self._rules))
        while len(self.chain) > 1 and (len(self.chain) > most or self.chain[0].round < floor):
            del self.blocks[self.chain.popleft().id]
        self.chain[0].forget_beyond(self._rules.staleness + 1)
        alive: set[Block] = set()
        for tip in reversed([*(old for old, seen in self.branches.items() if seen >= seen_before), *pinned]):
            if tip not in alive:
                start, path = self.path_to(tip)
                if self.blocks.get(start.id) is start:
                    alive.update([start, *path])
        for block in [block for block in self.branches if block not in alive]:
            del self.branches[block], self.blocks[block.id]
