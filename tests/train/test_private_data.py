import pytest

from distro_swarm.protocol.errors import UserError
from distro_swarm.train.data.sampling import Draw
from distro_swarm.train.requirements import check_can_train
from tests.train.runs import build, compute, opened


@pytest.fixture
def run(tmp_path):
    (tmp_path / "mine.txt").write_text("secret " * 200)
    return build(tmp_path, data="private = true")


def a_sample(learner):
    return bytes(learner.objective.batch(Draw(b"", b"", 1), range(1)).inputs[0].tolist())


def test_private_data_is_trained_on_and_never_enters_the_shared_store(run, tmp_path):
    manifest, blobs = run
    before = set(blobs.all_chunks())
    learner = opened(manifest, blobs, private_data=tmp_path / "mine.txt")
    assert b"secret" in a_sample(learner)
    assert learner.held_out_loss() > 0
    assert set(blobs.all_chunks()) == before


def test_it_is_tokenized_once_and_again_only_when_it_changes(run, tmp_path):
    def start():
        reports = []
        options = {"private_cache": tmp_path / "cache", "progress": lambda *report: reports.append(report)}
        learner = opened(*run, private_data=tmp_path / "mine.txt", **options)
        return bool(reports), a_sample(learner), learner.held_out_loss()

    first, second = start(), start()
    assert (first[0], second[0], first[1:]) == (True, False, second[1:])
    (tmp_path / "cache/index").write_bytes(b"\xc1damaged")
    assert start() == first
    (tmp_path / "mine.txt").write_text("other " * 200)
    assert b"other" in start()[1]
    assert not any(b"secret" in path.read_bytes() for path in (tmp_path / "cache").glob("*/*"))


def test_data_that_is_missing_or_not_wanted_is_explained(run, tmp_path):
    with pytest.raises(UserError, match="Add --data"):
        check_can_train(run[0], None)
    with pytest.raises(UserError, match="Add --data"):
        compute(opened(*run))
    with pytest.raises(UserError, match="no file or folder"):
        check_can_train(run[0], tmp_path / "absent")
    with pytest.raises(UserError, match="Leave out --data"):
        check_can_train(build(tmp_path / "public")[0], tmp_path / "mine.txt")


def test_a_peer_is_not_told_to_edit_the_run_file(run, tmp_path):
    (tmp_path / "mine.csv").write_text("id,story\n1,a")
    with pytest.raises(UserError, match=r"mine.csv, line 1: there is no column 'text'.*change the data"):
        opened(*run, private_data=tmp_path / "mine.csv")
