"""The install line, and the remedies that add to an installation."""

import json
import shlex
import subprocess
import sys
import tomllib
from importlib.metadata import PathDistribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from distro_swarm.protocol.errors import UserError
from distro_swarm.train import installation
from distro_swarm.train import requirements as extras

ROOT = Path(__file__).parents[2]
COMMIT = "c0ffee" * 6 + "abcd"
GIT = {"vcs_info": {"vcs": "git", "commit_id": COMMIT}}


@pytest.fixture
def record(tmp_path, monkeypatch):
    """The folder in which an installer describes this copy."""
    monkeypatch.setattr(installation, "distributions", lambda name: [PathDistribution(tmp_path)])
    return tmp_path


@pytest.mark.parametrize(
    ("origin", "source"),
    [
        ({"url": "https://code.example/s.git"} | GIT, f"git+https://code.example/s.git@{COMMIT}"),
        ({"url": "https://me:secret@code.example/s"} | GIT, f"git+https://code.example/s@{COMMIT}"),
        ({"url": "ssh://git@code.example/s"} | GIT, None),
        ({"url": "https://a.example/s.whl?token=secret", "archive_info": {}}, None),
        (
            {"url": "https://a.example/s.whl", "archive_info": {"hashes": {"sha256": "ab"}}},
            "https://a.example/s.whl#sha256=ab",
        ),
        ({"url": 'https://a.example/"$(x)`y`!.whl'}, "https://a.example/%22%24%28x%29%60y%60%21.whl"),
        ({}, None),
    ],
)
def test_the_source_is_where_this_copy_came_from(record, origin, source):
    (record / "direct_url.json").write_text(json.dumps(origin))
    assert installation.own_source() == source


def test_a_checkout_offers_only_a_commit_that_its_origin_has(record):
    def git(*arguments):
        settings = "-c", "user.name=a", "-c", "user.email=a@example.org", "-c", "commit.gpgsign=false"
        return subprocess.check_output(["git", *settings, *arguments], cwd=record, text=True).strip()

    git("init", "-q", "origin")
    git("-C", "origin", "commit", "-qm", "Pushed", "--allow-empty")
    git("clone", "-q", "origin", "my clone")
    git("-C", "my clone", "commit", "-qm", "Not pushed", "--allow-empty")
    url = (record / "my clone").as_uri()
    (record / "direct_url.json").write_text(json.dumps({"url": url, "dir_info": {"editable": True}}))
    assert installation.own_source() == url
    git("-C", "my clone", "remote", "set-url", "origin", "https://code.example/s")
    assert installation.own_source() == f"git+https://code.example/s@{git('-C', 'origin', 'rev-parse', '@')}"


@pytest.mark.parametrize(
    ("installer", "start"),
    [
        ("uv", ["uv", "pip", "install", "--python", "/my tools/python"]),
        ("pip", ["/my tools/python", "-m", "pip", "install"]),
    ],
)
def test_a_missing_extra_is_added_to_the_running_python(record, monkeypatch, installer, start):
    (record / "INSTALLER").write_text(f"{installer}\n")
    (record / "METADATA").write_text(
        'Requires-Dist: torch<9\nRequires-Dist: peft>=1; os_name != "x" and extra == "hf"\n'
        'Requires-Dist: transformers>=5; extra == "hf"\nRequires-Dist: pyarrow; extra == "data"\n'
        'Requires-Dist: backport; python_version < "3" and extra == "hf"\n'
    )
    monkeypatch.setattr(sys, "executable", "/my tools/python")
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    with pytest.raises(UserError) as caught:
        extras.require("peft", "LoRA")
    assert shlex.split(caught.value.remedy) == ["Run:", *start, "peft>=1", "transformers>=5"]
    assert installation.torch_requirement() == "torch<9"


@pytest.mark.parametrize(
    ("system", "machine", "python", "refusal"),
    [
        ("linux", "x86_64", (3, 14), None),
        ("darwin", "arm64", (3, 13), None),
        ("win32", "AMD64", (3, 13), None),
        ("darwin", "x86_64", (3, 13), "Intel Macs"),
        ("win32", "AMD64", (3, 14), "Python 3.13"),
    ],
)
def test_a_platform_gets_all_it_needs_or_a_refusal(monkeypatch, system, machine, python, refusal):
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    place = {"sys_platform": system, "platform_machine": machine, "python_version": "{}.{}".format(*python)}
    names = {one.name for one in map(Requirement, declared) if not one.marker or one.marker.evaluate(place)}
    assert bool("torch" in names and names & {"hivemind", "libp2p"}) == (refusal is None)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", system)
        patch.setattr(sys, "version_info", python)
        patch.setattr(installation.platform, "machine", lambda: machine)
        if refusal:
            with pytest.raises(UserError, match=refusal):
                installation.check_platform()
        else:
            installation.check_platform()
