from distro_swarm.protocol import reports
from distro_swarm.protocol.manifest import Rules
from distro_swarm.sim.world import World


def world_of(peers, rounds=60, *, seed=1, sizes=None, **rules):
    settings = {"round_seconds": 2.0, "token_cap": 800, "grace_seconds": 1.0, "patience_seconds": 10.0}
    world = World(seed, Rules(rounds, **settings | {"checkpoint_every": 10} | rules), **sizes or {})
    world.add(trains=False)
    return world, [world.add() for _ in range(peers)]


def said(machine, kind):
    return [report for _, report in machine.reports if isinstance(report, kind)]


def notices(machine):
    return {notice.kind: notice.message for notice in said(machine, reports.Notice)}
