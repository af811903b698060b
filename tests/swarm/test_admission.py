"""Invitations and orders, with real processes."""

import csv

from tests import faults
from tests.dashboard.client import stats
from tests.harness import BOOTSTRAP, PEER, agreed_round, small_run, until


def test_only_the_invited_train_and_the_host_steers_the_run(swarm, tmp_path):
    host = swarm.host(small_run(10**6, invite_only=True))
    other = swarm.host(small_run(10, invite_only=True), name="other")

    def order(*words, of=host):
        of.wait_for("joined")
        return swarm.command(*words, "--home", of.home, module=BOOTSTRAP).stdout

    tokens = {name: order("invite", name) for name in ("=ann", "bo", "cy")}
    assert all(len(token.split()) == 1 for token in tokens.values())
    ann, bo, cy = (
        swarm.peer(name, host.address, "--invite", token, prepare=faults.paced)
        for name, token in tokens.items()
    )
    agreed_round([ann, bo, cy])

    strangers = [
        (swarm.peer(f"stranger{number}", ann.address, *flags), expected)
        for number, (flags, expected) in enumerate(
            [
                ([], "invite-only"),
                (["--invite", order("invite", "guest", of=other)], "not for this run"),
                (["--invite", tokens["bo"]], "already used"),
                (["--invite", tokens["bo"][:-9]], "cut short"),
            ]
        )
    ]
    for stranger, expected in strangers:
        assert expected in stranger.refusal()
        assert not (stranger.home / "blobs").exists()
    assert "invite-only" in swarm.start(PEER, "status", host.address).refusal()
    assert "already" in swarm.start(BOOTSTRAP, "invite", "Bo", "--home", host.home).refusal()
    assert "run's key" in swarm.start(BOOTSTRAP, "revoke", "bo", "--home", ann.home).refusal()

    order("revoke", "cy")
    assert "revoked" in cy.refusal()
    assert "revoked" in swarm.peer("cy", bo.address).refusal()
    assert len({node.wait_for("excluded", peer_id=cy.peer_id)["round"] for node in (host, ann, bo)}) == 1

    order("pause")
    for node in (host, ann, bo):
        node.wait_for("notice", kind="run_paused")
    bo.kill()
    bo = swarm.peer("bo", prepare=faults.paced)  # its home remembers the invitation
    until(lambda: bo.round == ann.round == host.round, "the restarted peer to catch up")
    paused_at = host.round
    order("resume")
    agreed_round([ann, bo], after=paused_at)
    order("end")
    assert ann.finish() == bo.finish()

    swarm.command("verify", "--home", host.home, "--csv", tmp_path / "credit.csv")
    rows = {row["invitation"]: row for row in csv.DictReader((tmp_path / "credit.csv").open())}
    assert {name: row["excluded"] for name, row in rows.items()} == {"'=ann": "", "bo": "", "cy": "revoked"}
    assert sum(int(row["tokens"]) for row in rows.values()) == ann.chain()[ann.round]["tokens"]


def test_audits_exclude_a_peer_that_trains_backwards_and_tell_it_why(swarm):
    host = swarm.host(small_run(10**6, audits=True, faults=1, min_peers=4))
    honest = [swarm.peer(name, host.address, prepare=faults.paced) for name in "abc"]
    cheat = swarm.peer("cheat", host.address, prepare=faults.flipped_signs)

    assert "do not lower the loss" in cheat.refusal()

    assert agreed_round(honest, after=host.wait_for("excluded")["round"])
    assert [event["peer_id"] for event in host.events("excluded")] == [cheat.peer_id]


def test_a_stranger_is_admitted_by_its_work_and_earns_credit_while_the_host_is_down(swarm):
    host = swarm.host(small_run(10**6, admission="work", token_cap=256))
    host.wait_for("notice", kind="no_members")
    token = swarm.command("invite", "first", "--home", host.home, module=BOOTSTRAP).stdout
    first = swarm.peer(
        "first", host.address, "--invite", token, "--dashboard", "127.0.0.1:0", prepare=faults.paced
    )
    first.wait_for_round(25)
    host.kill()

    stranger = swarm.peer("stranger", first.address, prepare=faults.paced)

    admitted = stranger.wait_for("admitted", peer_id=stranger.peer_id)["round"]
    trials = stranger.events("probation")  # a busy machine makes none in some rounds
    assert admitted > trials[0]["round"] + 12
    assert trials[0]["shown"] == 0 < max(one["shown"] for one in trials) <= 12
    agreed_round([first, stranger], after=admitted)
    assert (
        min(at for at, done in first.chain().items() if stranger.peer_id in done["contributors"]) > admitted
    )
    url = first.wait_for("listening")["dashboard"]
    until(lambda: stats(url)["admission"]["members"] == 2, lambda: stats(url)["admission"])
    credits = swarm.command("verify", "--home", stranger.home, "--json").wait_for("verified")["credits"]
    assert any(one["peer_id"] == stranger.peer_id and one["tokens"] > 64 for one in credits)
