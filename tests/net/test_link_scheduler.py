"""The scheduler alone, on made-up time."""

import heapq

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distro_swarm.net.link_scheduler import PACED_BYTES, SLICE_BYTES, LinkSchedule, LinkScheduler
from distro_swarm.net.neighbours import Answer, Pace, Stream
from distro_swarm.protocol import limits
from distro_swarm.protocol.limits import CHUNK_BYTES, MAX_IDS_PER_MESSAGE, PIECE_BYTES
from distro_swarm.protocol.messages import (
    Data,
    GetCheckpoint,
    GetSeals,
    Have,
    Head,
    Missing,
    Offer,
    Seals,
    Streamed,
    Want,
)

quickly = settings(max_examples=50, deadline=None)
ID, BLOB = bytes(32), b"blob"


def link_with(*items, scheduler=None):
    link = LinkSchedule(scheduler or LinkScheduler())
    for item in items:
        link.push(item)
    return link


def drain(link, now=0.0):
    return list(iter(lambda: link.pop(now), None))


def answers(count, size, blob=None):
    return Answer(Want((ID,) * count, blob), lambda _: Data(bytes(size)))


def writes(link, size, now=0.0):
    """When each part is written, and its size."""
    while size:
        part, wait = link.book_write(size, now)
        size, now = size - part, now + wait
        yield now, part


@quickly
@given(
    st.lists(st.tuples(st.sampled_from(["have", "head", "piece", "chunk"]), st.integers(1, 400)), max_size=20)
)
def test_everything_goes_out_once_and_in_order_messages_then_pieces_then_chunks(pushes):
    link, ids = link_with(), {"have": [], "head": [], "piece": [], "chunk": []}
    for number, (kind, count) in enumerate(pushes):
        ids[kind] += (new := tuple((number, n) for n in range(count)))
        items = {"have": Have(new), "head": Head(ID, number, 0, 0), "piece": Answer(Want(new), Missing)}
        link.push(items.get(kind, Answer(Want(new, BLOB), Missing)))

    sent = drain(link)

    replies = [Missing(id_) for id_ in ids["piece"] + ids["chunk"]]
    haves, heads = ([one for one in sent if isinstance(one, kind)] for kind in (Have, Head))
    assert sent[len(haves) + len(heads) :] == replies
    assert [id_ for have in haves for id_ in have.ids] == ids["have"]
    assert all(len(have.ids) <= MAX_IDS_PER_MESSAGE for have in haves)
    assert [head.round for head in heads[-1:]] == [number for number, _ in ids["head"][-1:]]


def test_waiting_announcements_are_merged_and_only_the_newest_head_is_sent():
    link = link_with(Have((b"a",)), Have((b"b",)), Head(ID, 1, 0, 0), Head(ID, 2, 0, 0))

    assert drain(link) == [Have((b"a", b"b")), Head(ID, 2, 0, 0)]


def test_a_reply_is_read_only_when_its_turn_comes():
    read = []
    link = link_with(Answer(Want((b"a", b"b")), lambda id_: read.append(id_) or Missing(id_)))

    assert (link.pop(0), read) == (Missing(b"a"), [b"a"])


@pytest.mark.parametrize(
    ("item", "most"), [(answers(1, 1), limits.MAX_QUEUED_ITEMS), (Seals(()), limits.MAX_QUEUED_REPLIES)]
)
def test_a_link_whose_reader_lags_overflows_and_queues_no_more(item, most):
    link = link_with(*[item] * most)
    link.pop(0)
    link.push(item)
    assert not link.has_overflowed

    for _ in range(10):
        link.push(item)
    assert link.has_overflowed and len(drain(link)) == most + 1


@quickly
@given(
    st.floats(1e4, 1e7),
    st.lists(st.tuples(st.floats(0, 5), st.integers(1, CHUNK_BYTES)), min_size=1, max_size=6),
    st.sampled_from(["upload", "download"]),
)
def test_a_cap_holds_over_all_links_in_every_window_and_is_used_up(cap, transfers, direction):
    scheduler = LinkScheduler(**{f"max_{direction}": cap})
    links = [LinkSchedule(scheduler) for _ in transfers]
    due, done = sorted((start, number, size) for number, (start, size) in enumerate(transfers)), []
    while due:
        now, number, left = heapq.heappop(due)
        if direction == "upload":
            size, wait = links[number].book_write(left, now)
        else:
            wait = links[number].book_read(size := min(left, SLICE_BYTES), now)
        done.append((now + wait, 1.04 * size + 100))
        if left > size:
            heapq.heappush(due, (now + wait, number, left - size))

    for first, (since, _) in enumerate(done):
        moved = 0
        for at, size in done[first + 1 :]:
            moved += size
            assert moved <= cap * (at - since + 0.1001)
    assert done[-1][0] <= max(transfers)[0] + sum(size for _, size in done) / cap
    assert scheduler.sent + scheduler.received == sum(size for _, size in transfers)


def test_links_under_a_cap_take_turns_by_the_slice():
    scheduler = LinkScheduler(max_upload=10_000)
    one, other = (writes(LinkSchedule(scheduler), CHUNK_BYTES) for _ in range(2))

    parts = [part for pair in zip(one, other, strict=True) for part in pair]

    assert parts == sorted(parts) and {size for _, size in parts} == {SLICE_BYTES}


def test_without_limits_a_write_is_whole_and_at_once():
    assert list(writes(link_with(), 10**7)) == [(0, 10**7)]


def test_a_paced_write_goes_in_timed_slices_until_the_pace_is_lifted():
    link = link_with(Pace(PACED_BYTES))
    parts, at_once = writes(link, 2 * PIECE_BYTES), PIECE_BYTES // PACED_BYTES

    assert [next(parts) for _ in range(at_once + 2)] == [(at, PACED_BYTES) for at in (*[0] * at_once, 1, 2)]
    link.push(Pace(None))
    assert list(parts) == [(2, PIECE_BYTES - 2 * PACED_BYTES)]


@quickly
@given(st.floats(1e4, 1e5), st.floats(1e4, 1e5))
def test_the_slower_of_a_pace_and_a_cap_decides(pace, cap):
    *_, (end, _) = writes(link_with(Pace(pace), scheduler=LinkScheduler(cap)), 10**7)

    assert end == pytest.approx(10**7 / min(pace, cap / 1.052), rel=0.02)


def test_a_pace_does_not_hold_up_requests_once_the_download_has_run_dry():
    link = link_with(Pace(1_000), Want((ID,)))
    link.book_read(SLICE_BYTES, 0.0)

    assert [link.book_write(PIECE_BYTES, now)[0] for now in (0.2, 0.4)] == [PACED_BYTES, PIECE_BYTES]


def test_a_joiner_gets_a_fifth_of_a_busy_uplink_and_all_of_an_idle_one():
    scheduler = LinkScheduler()
    member = link_with(answers(160, PIECE_BYTES), scheduler=scheduler)
    joiner = link_with(answers(100, CHUNK_BYTES, BLOB), scheduler=scheduler)

    assert sum(bool(joiner.pop(0)) for _ in iter(lambda: member.pop(0), None)) == 1 + 10
    assert joiner.retry_seconds and not member.retry_seconds
    assert len(drain(joiner, now=1)) == 89 and not joiner.retry_seconds


def test_a_joiner_hears_from_a_slow_busy_uplink_every_two_seconds():
    scheduler = LinkScheduler()
    member = link_with(answers(12, PIECE_BYTES), scheduler=scheduler)
    joiner = link_with(answers(100, CHUNK_BYTES, BLOB), scheduler=scheduler)

    assert [step / 2 for step in range(12) if member.pop(step / 2) and joiner.pop(step / 2)] == [0, 2, 4]


@pytest.mark.parametrize(
    ("message", "per_second"), [(Head(ID, 0, 0, 0), 2_000), (GetSeals(()), 100), (GetCheckpoint(), 2)]
)
def test_a_demanding_neighbour_is_read_more_slowly_and_no_other_is(message, per_second):
    scheduler, now = LinkScheduler(), 0.0
    link, other = LinkSchedule(scheduler), LinkSchedule(scheduler)
    for _ in range(5 * per_second):
        now += link.book_message(message, now)

    assert now == pytest.approx(5 - 2), "after a burst of two seconds"
    assert other.book_message(message, now) == 0


@pytest.mark.parametrize(
    ("request_", "replies"),
    [(Want((ID, ID), BLOB), [Missing(ID), Data(b"")]), (GetCheckpoint(), [Offer(None, ())])],
)
def test_a_long_message_is_read_only_while_a_blob_or_an_offer_is_due(request_, replies):
    link = link_with(Want((ID,)))
    assert link.frame_limit == limits.MAX_UNASKED_BYTES

    link.push(request_)
    for reply in (Data(b""), Have(()), *replies):
        assert link.frame_limit == limits.MAX_FRAME_BYTES
        link.book_message(reply, 0)
    assert link.frame_limit == limits.MAX_UNASKED_BYTES


def test_streamed_parts_follow_requested_ones_and_only_so_many_wait():
    parts = [Stream(lambda number=number: Streamed(bytes(32), b"%d" % number)) for number in range(40_000)]
    link = link_with(Stream(lambda: None), *parts, Answer(Want((b"id",)), Missing))

    sent = list(iter(lambda: link.pop(0.0), None))

    assert sent[0] == Missing(b"id") and sent[1:] == [part.read() for part in parts[-32_768:]]
    assert not link.has_overflowed
