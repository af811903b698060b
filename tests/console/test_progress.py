from distro_swarm.console.output import PlainLines
from distro_swarm.node.worker.pacing import paced
from distro_swarm.train.data.reading import read_records
from distro_swarm.train.data.sources import Source


def test_each_reading_of_the_data_says_once_that_it_is_done(tmp_path, capsys):
    (path := tmp_path / "data.txt").write_text("Some words.\n" * 30_000)
    progress = paced(PlainLines(trains=None).report)

    for _ in range(2):
        for record in read_records(Source((path,)), progress):
            list(record.pieces)
        assert capsys.readouterr().out.count("Reading data: 100%") == 1
