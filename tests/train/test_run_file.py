import subprocess
import sys

import pytest

from distro_swarm.protocol.errors import UserError
from distro_swarm.train.presets import PRESETS
from distro_swarm.train.runfile import load_run_file, write_run_file

CLEAN = '[run]\nrounds = 2000\n[model]\npreset = "tiny"\n[data]\npath = "café"\n[swarm]\nround_seconds = 3\n'
TINY = '[model]\npreset = "tiny"\n'


def load(tmp_path, content):
    path = tmp_path / "run.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_run_file(path)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.replace("[model]", "[Model]").replace("tiny", "TINY").replace("round_seconds", "Round-Seconds"),
        CLEAN.replace("2000", "2e3").replace("= 3", "= 3.0").replace('"café"', '["café"]'),
        '# a comment\nversion = "1"\n' + CLEAN,
    ],
)
def test_ordinary_variations_give_the_same_run(tmp_path, content):
    assert load(tmp_path, content).fingerprint == load(tmp_path, CLEAN).fingerprint


def test_a_changed_setting_changes_the_fingerprint(tmp_path):
    assert load(tmp_path, CLEAN.replace("2000", "2001")).fingerprint != load(tmp_path, CLEAN).fingerprint


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "exactly one of preset, name and task"),
        ("[model\n", "not valid TOML.*line 1"),
        (b"[run]\nname = '\xe9'", "line 2, is not UTF-8"),
        pytest.param("#" * 300_000, "too large for a run file", id="huge"),
        ("version = 3\n" + TINY, "version 3.*Upgrade"),
        ('[model]\npreset = "tinny"', "Did you mean tiny"),
        ('[modle]\npreset = "tiny"', r"Did you mean \[model\]"),
        (TINY + "rounds = 5", r"Put it under \[run\]"),
        (TINY + "[optimizer]\nlearning_rate = 0.1", "Did you mean lr"),
        (TINY + '[run]\nrounds = "5"', "without quotes"),
        (TINY + "[run]\nrounds = 0", "rounds = 0 is not valid"),
        (TINY + "[optimizer]\nlr = nan", "lr = nan is not valid"),
        (TINY + "Preset = 'small'", "set twice"),
        (TINY + "kv_heads = 3", "multiple of kv_heads"),
        (TINY + "width = 100", "multiple of twice the heads"),
        (TINY + "lora_rank = 4", "does not apply to a Llama preset"),
        (TINY + "[data]\npath = 'a'\nprivate = true", "only one of"),
        (TINY + "[data]\nencoding = 'rot13'", "encoding 'rot13' is not known"),
        (TINY + "[swarm]\npatience_seconds = 1", "patience_seconds must be at least"),
        ('[model]\npreset = "unet-tiny"', "needs images"),
        ('[model]\nname = "a"\nweights = "b"', "exported folder as its name"),
        ('[model]\nname = "a"\nlora_alpha = 4', "no lora_rank"),
        ('[model]\ntask = "a"\n[data]\npath = "b"', "finds its own data"),
    ],
)
def test_a_mistake_is_named(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        load(tmp_path, content)


def test_a_missing_file_says_how_to_make_one(tmp_path):
    with pytest.raises(UserError, match="distro-bootstrap init"):
        load_run_file(tmp_path / "absent.toml")


def test_written_paths_lead_to_the_same_place_from_the_run_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = tmp_path / 'my "books" \\ é\n'
    data.mkdir()
    write_run_file("runs/a b.toml", data=data.name, weights=data.name, rounds=7)
    run_file = load_run_file("runs/a b.toml")
    assert run_file.resolve(run_file.data.path[0]).resolve() == data
    assert run_file.resolve(run_file.model.weights).resolve() == data
    assert (run_file.name, run_file.run.rounds, run_file.shape) == ("a b", 7, PRESETS["tiny"])


def test_writing_never_replaces_a_file_or_leaves_a_bad_one(tmp_path):
    path = tmp_path / "run.toml"
    for options in ({"preset": "huge"}, {"rounds": 0}, {"data": tmp_path / "absent"}):
        with pytest.raises(UserError):
            write_run_file(path, **options)
    assert not path.exists()
    path.write_text("mine")
    with pytest.raises(UserError, match="already exists"):
        write_run_file(path)
    assert path.read_text() == "mine"


def test_an_invite_only_run_tolerates_a_fault_and_audits(tmp_path):
    write_run_file(tmp_path / "run.toml", invite_only=True)
    rules = load_run_file(tmp_path / "run.toml").rules(1, 1)
    assert (rules.invite_only, rules.faults, rules.audits) == (True, 1, True)


def test_the_largest_preset_is_the_reports_model():
    assert PRESETS["llama-1.2b"].parameters == pytest.approx(1.2e9, rel=0.01)


def test_reading_a_run_file_and_checking_needs_do_not_import_torch():
    code = (
        "from distro_swarm.train import runfile, requirements; import sys; sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
