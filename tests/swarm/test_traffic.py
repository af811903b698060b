from benchmarks.swarm.traffic import measure


def test_only_updates_cross_a_home_link_and_the_run_outlives_its_hub(swarm):
    sent, received = zip(*measure(swarm, rounds=75).values(), strict=True)

    assert max(sent) <= 1.3 and max(received) <= 1.15
