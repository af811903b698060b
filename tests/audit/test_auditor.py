"""Whom an auditor blames, given the updates that have landed."""

import pytest

from distro_swarm.audit import auditor as auditing
from distro_swarm.audit.auditor import Auditor
from distro_swarm.audit.dossier import AGREEMENTS
from distro_swarm.core.replica.publisher import EMPTY_PAYLOAD
from distro_swarm.ledger.evidence import Evidence, assigned_basis
from distro_swarm.protocol.manifest import Manifest, Rules
from distro_swarm.protocol.standing import Finding
from tests.train.runs import build, compute, opened

ME, FIRST, SECOND = (letter * 32 for letter in (b"m", b"f", b"s"))


@pytest.fixture(scope="module")
def learner(tmp_path_factory):
    return opened(*build(tmp_path_factory.mktemp("run"), swarm="token_cap = 32\ngrace_seconds = 1"))


def copies(original, copier, slots):
    """Equal updates, of which the copier's arrive ten grace times later."""
    return [
        Evidence(author, slot, 32, bytes([slot]) * 40, 100.0 * slot + delay)
        for slot in slots
        for author, delay in ((original, 0), (copier, 10))
    ]


def test_the_later_of_equal_updates_is_the_copy(learner):
    auditor = Auditor(learner, ME)

    assert auditor.review(copies(FIRST, SECOND, [1, 2]), frozenset(), 0.0) == []
    assert auditor.review(copies(FIRST, SECOND, [3]), frozenset(), 0.0) == [Finding(SECOND, "copied")]
    assert auditor.review([], frozenset([SECOND]), 0.0) == []


def test_an_update_that_lands_again_after_a_reorganisation_counts_once(learner):
    assert Auditor(learner, ME).review(copies(FIRST, SECOND, [1, 1, 1, 1]), frozenset(), 0.0) == []


def test_what_was_seen_of_much_larger_payloads_is_forgotten(learner, monkeypatch):
    auditor = Auditor(learner, ME)
    auditor.review(copies(FIRST, SECOND, [1, 2]), frozenset(), 0.0)

    monkeypatch.setattr(learner, "payload_bytes", learner.layout.payload_bytes // 2)

    assert auditor.review(copies(FIRST, SECOND, [3, 4]), frozenset(), 0.0) == []
    assert auditor.review(copies(FIRST, SECOND, [5]), frozenset(), 0.0) == [Finding(SECOND, "copied")]


@pytest.mark.parametrize("private", [False, True])
def test_a_payload_in_another_authors_basis_is_a_copy_whoever_came_first(tmp_path, private):
    data = "private = true" if private else 'path = "text.txt"'
    run = build(tmp_path, data=data, swarm="token_cap = 32\ninvite_only = true")
    learner = opened(*run, private_data=tmp_path / "text.txt" if private else None)
    bases = {key: [assigned_basis(run[0], key, slot) for slot in range(40)] for key in (FIRST, SECOND)}
    slot = next(slot for slot in range(1, 40) if bases[FIRST][slot] != bases[SECOND][slot])
    learner.prepare(learner.standing, None, None, bases[FIRST][slot])
    payload = compute(learner).payload
    landed = [Evidence(author, slot, 32, payload, at) for at, author in enumerate((SECOND, FIRST))]

    assert Auditor(learner, ME).review(landed, frozenset(), 0.0) == [Finding(SECOND, "copied")]
    assert len(set(bases[FIRST])) > 20


def test_an_empty_update_has_no_basis_to_keep_and_nor_has_a_run_of_release_0_1(tmp_path):
    learner = opened(*build(tmp_path, swarm="token_cap = 32\ninvite_only = true"))
    landed = [Evidence(FIRST, slot, 1, EMPTY_PAYLOAD, 0.0) for slot in range(1, 5)]

    assert Auditor(learner, ME).review(landed, frozenset(), 0.0) == []
    old = Manifest("run", bytes(32), Rules(9, 1.0, 1, 1.0, 5.0, audits=True), {}, {}, 1, 1, bytes(32), (), ())
    assert assigned_basis(old, FIRST, 1) is None


def test_an_auditor_never_accuses_itself(learner):
    assert Auditor(learner, ME).review(copies(FIRST, ME, range(5)), frozenset(), 0.0) == []


@pytest.mark.parametrize("private", [False, True])
def test_only_on_shared_data_is_it_an_offence_to_disagree(tmp_path, monkeypatch, private):
    run = build(tmp_path, data="private = true" if private else 'path = "text.txt"', swarm="token_cap = 32")
    learner = opened(*run, private_data=tmp_path / "text.txt" if private else None)
    compute(learner)
    scores = {b"f": 20.0, b"s": -20.0}
    monkeypatch.setattr(auditing, "probe_of", lambda _, payload: payload[1:])
    monkeypatch.setattr(auditing, "agreement_with_momentum", lambda probe, _: scores[probe])
    auditor = Auditor(learner, ME)

    for slot in range(12):
        landed = [Evidence(author, slot, 32, bytes([slot]) + author[:1], 0.0) for author in (FIRST, SECOND)]
        findings = auditor.review(landed, frozenset(), 1_000.0)

    assert findings == ([] if private else [Finding(SECOND, "useless")])


def test_random_updates_are_found_when_payloads_have_shrunk_and_time_is_short(tmp_path, monkeypatch):
    learner = opened(*build(tmp_path, swarm="token_cap = 32"))
    compute(learner)
    learner.payload_bytes = min(auditing.CLEAR_BYTES, learner.layout.payload_bytes) // 4
    scores = {b"f": 3.0, b"s": 0.1}  # of one payload; those of several add up as their root
    monkeypatch.setattr(auditing, "PROBES_IN_DEBT", 0)
    monkeypatch.setattr(auditing, "probe_of", lambda _, *payloads: payloads)
    monkeypatch.setattr(auditing, "agreement_with_momentum", lambda of, _: scores[of[0][1:]] * len(of) ** 0.5)
    auditor = Auditor(learner, ME)
    auditor._can_redraw = False

    for slot in range(4 * AGREEMENTS):
        auditor._credit = -1_000.0
        landed = [Evidence(author, slot, 32, bytes([slot]) + author[:1], 0.0) for author in (FIRST, SECOND)]
        findings = auditor.review(landed, frozenset(), 1_000.0)

    assert findings == [Finding(SECOND, "useless")]


@pytest.mark.parametrize("are_equal", [False, True])
def test_beside_receipts_only_equal_updates_are_worth_borrowing_time_for(tmp_path, monkeypatch, are_equal):
    learner, redraws = opened(*build(tmp_path, swarm="token_cap = 32\ninvite_only = true")), []
    monkeypatch.setattr(auditing, "REDRAW_CHANCE", 1)
    monkeypatch.setattr(auditing, "assigned_basis", lambda _, author, slot: slot)  # both have the same
    monkeypatch.setattr(Auditor, "_score", lambda *_: None)
    monkeypatch.setattr(Auditor, "_redraw", lambda *_, **__: redraws.append(True))
    landed = [
        Evidence(author, slot, 32, bytes([slot]) + (b"" if are_equal else author), 0.0)
        for slot in range(3)
        for author in (FIRST, SECOND)
    ]
    auditor = Auditor(learner, ME)
    auditor._credit = -1_000.0

    auditor.review(landed, frozenset(), 1_000.0)

    assert learner.rules.receipt_tokens and bool(redraws) == are_equal
