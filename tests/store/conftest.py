import shutil

import pytest

from tests.homes import command, host, join, quick_run


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A founder's home that has trained all 10 rounds, with its run file, and an order still waiting."""
    folder = tmp_path_factory.mktemp("trained")
    (folder / "run.toml").write_text(quick_run(9, invite_only=True, faults=0, audits=False))
    host(folder / "home", folder / "run.toml").succeeded()
    shutil.copytree(folder / "home", folder / "new")
    command("invite", "attic", "--home", folder / "home").succeeded()
    command("extend", 1, "--home", folder / "home").succeeded()
    join(folder / "home").succeeded()
    host(folder / "home").succeeded()  # so quick a peer may leave before it lets go of an old checkpoint
    command("extend", 1, "--home", folder / "home").succeeded()
    return folder


@pytest.fixture
def run_file(trained):
    return trained / "run.toml"


@pytest.fixture
def home(trained, tmp_path):
    return shutil.copytree(trained / "home", tmp_path / "home")


@pytest.fixture
def new_home(trained, tmp_path):
    """The same home before any training."""
    return shutil.copytree(trained / "new", tmp_path / "new")
