"""`make benchmarks` leaves no module out, and notices one that fails."""

from benchmarks import toy

MAIN = 'if __name__ == "__main__":\n    pass\n'


def test_every_benchmark_has_a_toy_run():
    assert toy.uncovered(toy.FOLDER, toy.COMMANDS) == []


def test_a_program_must_be_started_and_another_module_imported(tmp_path):
    sources = {
        "listed": f'from . import helper, only_imported\nCHILD = "bench.child"\n{MAIN}',
        "child": MAIN,
        "helper": "from bench.deeper import thing",
        "deeper": "",
        "only_imported": MAIN,
        "unused": "",
    }
    (folder := tmp_path / "bench").mkdir()
    for name, source in sources.items():
        (folder / f"{name}.py").write_text(source)

    assert toy.uncovered(folder, ["listed --small"]) == ["bench.only_imported", "bench.unused"]


def test_a_failure_is_reported_with_its_output(tmp_path, capsys):
    assert not toy.run("no_such_module", tmp_path)
    assert "No module named benchmarks.no_such_module" in capsys.readouterr().out
