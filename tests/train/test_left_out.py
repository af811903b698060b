"""What a field asks for is honoured, and whatever is not used is named."""

import gzip
import json

import datasets
import numpy as np
import pytest
from PIL import Image

from distro_swarm.protocol.errors import UserError
from distro_swarm.train.data.sampling import Draw
from distro_swarm.train.data.shards import NOT_SCORED, TOKEN_BITS
from tests.train.runs import MINI_LLAMA, TEXT, build, opened
from tests.train.test_reading import DOCUMENTS, JSONL, TOKENS, parquet, tokens_of, write

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 123456\n"
LONG = json.dumps({"text": TEXT}) + "\n"


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def shown(path, **options):
    """The tokens as text, with each trained stretch in brackets."""
    text, was_trained = "", False
    for token in tokens_of(path, context=400, **options):
        is_trained = not token & int(NOT_SCORED)
        text += ("[" if is_trained else "]") * (is_trained != was_trained) + chr(token & int(TOKEN_BITS))
        was_trained = is_trained
    return text + "]" * was_trained


ASKED = "User:\nAdd.\n\n2, 3\n\nAssistant:\n[5\0]"
LAYOUTS = {
    "alpaca": ({"instruction": "Add.", "input": "2, 3", "output": "5"}, ASKED),
    "dolly": ({"Instruction": "Add.", "context": "2, 3", "response": 5}, ASKED),
    "no input": ({"instruction": "Add.\n\n2, 3", "input": "", "output": "5"}, ASKED),
    "question": ({"question": "Add.", "context": "2, 3", "answer": "5"}, ASKED),
    "input": ({"input": "Add.\n\n2, 3", "output": "5"}, ASKED),
    "system": ({"system": "Hm.", "prompt": "Add.\n\n2, 3", "completion": "5"}, "System:\nHm.\n\n" + ASKED),
    "history": (
        {"instruction": "Add.", "input": "2, 3", "output": "5", "history": [["a", "b"]]},
        "User:\na\n\nAssistant:\n[b\0]" + ASKED,
    ),
    "sharegpt": (
        {"system": "Hm.", "conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]},
        "System:\nHm.\n\nUser:\na\n\nAssistant:\n[b\0]",
    ),
    "labels": ({"input_ids": [97, 98, 99], "labels": [-100, -100, 99]}, "ab[c]"),
    "shifted labels": ({"input_ids": [97, 98, 99], "labels": [-100, 99, -100]}, "ab[c]"),
    "mask": ({"input_ids": [97, 98, 99], "completion_mask": [0, 0, 1]}, "ab[c]"),
    "padding": ({"input_ids": [0, 97, 98, 0], "attention_mask": [0, 1, 1, 0]}, "[ab]"),
}


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_field_that_changes_what_is_learned_is_honoured(tmp_path, layout, suffix):
    row, expected = LAYOUTS[layout]
    content = lines(row) if suffix == "jsonl" else parquet({key: [value] for key, value in row.items()})
    assert shown(write(tmp_path / f"a.{suffix}", content)) == expected


def test_a_masked_row_longer_than_the_context_loses_no_trained_token(tmp_path):
    ids = list(range(1, 201))
    path = write(tmp_path / "a.jsonl", lines({"input_ids": ids, "labels": [-100] * 70 + ids[70:]}))
    flagged = np.array(tokens_of(path), np.uint32)
    assert (flagged & TOKEN_BITS)[flagged & NOT_SCORED == 0].tolist() == ids[70:]


@pytest.mark.parametrize("field", [{"weight": 0}, {"label": False}])
def test_a_row_that_is_marked_as_bad_is_not_trained_on(tmp_path, field):
    rows = [{"prompt": "a", "completion": "bad", **field}, {"prompt": "a", "completion": "b"}]
    assert shown(write(tmp_path / "a.jsonl", lines(*rows))) == "User:\na\n\nAssistant:\n[b\0]"


def test_the_remedy_for_unknown_columns_keeps_the_prompts(tmp_path):
    write(tmp_path / "a.csv", "frage,antwort\n" + "Add 2 and 3.,5\n" * 9)
    with pytest.raises(UserError, match="prompt_column"):
        build(tmp_path, data='path = "a.csv"')
    run = build(tmp_path, data='path = "a.csv"\ncolumn = "antwort"\nprompt_column = "frage"')
    batch = opened(*run).objective.batch(Draw(b"", b"", 1), range(1))
    assert (bytes(batch.inputs[0].tolist()), batch.scored) == (b"User:\nAdd 2 and 3.\n\nAssistant:\n5", 2)


@pytest.mark.parametrize(
    "rows",
    [
        ['"Go home, she said', "and left"],
        ['"Go home, she said', 'and left."'],
        ['"Go," she said', '"No"'],
    ],
)
def test_quotes_in_a_plain_tsv_are_text(tmp_path, rows):
    content = "id\ttext\n" + "".join(f"{number}\t{text}\n" for number, text in enumerate(rows))
    path = write(tmp_path / "a.tsv.gz", gzip.compress(content.encode()))
    assert bytes(tokens_of(path)).decode().split("\0") == [*rows, ""]


def test_a_lone_tsv_column_may_hold_a_stray_quote(tmp_path):
    assert bytes(tokens_of(write(tmp_path / "a.tsv", 'text\n"Go\nhome\n'))) == b'"Go\0home\0'


@pytest.mark.parametrize("key", ["paths", "dataset"])
@pytest.mark.parametrize("has_splits", [False, True])
def test_a_folder_from_save_to_disk_is_read(tmp_path, key, has_splits):
    saved = datasets.Dataset.from_dict({"text": DOCUMENTS})
    if has_splits:
        saved = datasets.DatasetDict(train=saved, test=datasets.Dataset.from_dict({"text": ["other"]}))
    saved.save_to_disk(tmp_path, num_shards={"train": 2} if has_splits else 2)
    folder = tmp_path / "train" if has_splits else tmp_path
    datasets.load_from_disk(folder).map(lambda row: {"text": "cached"})  # leaves a cache file beside the data

    def read():
        return bytes(tokens_of(tmp_path) if key == "paths" else tokens_of(dataset=str(tmp_path)))

    assert read() == TOKENS
    (folder / "data-00001-of-00002.arrow").unlink()
    with pytest.raises(UserError, match=r"data-00001-of-00002.arrow.*download"):
        read()


UNFINISHED = {
    **{f"a.{suffix}": (POINTER, "Git LFS") for suffix in ("txt", "jsonl.gz", "csv", "parquet", "npy", "bin")},
    "annexed.txt": ("/annex/objects/SHA256E-s12--00.txt\n", "git-annex"),
    "a.txt.crdownload": ("Half of", "unfinished download"),
    "a.jsonl.part": (JSONL, "unfinished download"),
    "page.parquet": ("<!DOCTYPE html>\n<html>Sign in</html>", "web page"),
    "page.txt.gz": ("\n<html>Not found</html>", "web page"),
    "cut.jsonl": (JSONL[:-9], "cut short"),
    "cut.parquet": (parquet({"text": DOCUMENTS})[:-9], "cut short"),
    "cut.arrow": (b"\xff\xff\xff\xff\x70\0\0\0\1", "cut short"),
}


@pytest.mark.parametrize("name", UNFINISHED)
def test_a_broken_download_is_named_as_one(tmp_path, name):
    content, message = UNFINISHED[name]
    write(tmp_path / "good.txt", "Text")
    write(tmp_path / name, content)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        tokens_of(tmp_path)


def test_a_link_to_a_file_that_never_came_is_named(tmp_path):
    write(tmp_path / "good.txt", "Text")
    (tmp_path / "gone.txt").symlink_to(tmp_path / "absent")
    with pytest.raises(UserError, match=r"gone.txt is a link"):
        tokens_of(tmp_path)


NAMED = {
    "field": ({"a.jsonl": lines({"text": "a"}, {"text": "b", "title": "c"})}, "'title'", "a.jsonl, line 2"),
    "csv column": ({"a.csv": "text,title\na,b"}, "'title'", "a.csv, line 2"),
    "parquet column": ({"a.parquet": parquet({"text": ["a"], "title": ["b"]})}, "'title'", "a.parquet"),
    "title": ({"a.csv": "Export of May\ntext\na"}, "above the header", "a.csv"),
    "empty row": ({"a.jsonl": lines({"text": None})}, "empty", "a.jsonl, line 1"),
    "empty file": ({"a.txt": ""}, "empty", "a.txt"),
    "empty table": ({"a.jsonl": ""}, "empty", "a.jsonl"),
    "hidden": ({".notes.txt": "a"}, "hidden", ".notes.txt"),
    "readme": ({"README.md": "a"}, "describe the data", "README.md"),
    "binary": ({"logo.png": b"\x89PNG\0\0\0\1"}, "not text", "logo.png"),
    "dolma": ({"documents/a.jsonl": LONG, "attributes/a.jsonl": "{}"}, "describe the data", "attributes"),
    "script": ({"load.py": "import os"}, "plain text beside tables", "load.py"),
    "split": ({"validation-0.jsonl": LONG}, "test or validation", "validation-0.jsonl"),
    "series": ({"b-00000-of-00003.jsonl": LONG}, "numbered series", "b-00000-of-00003.jsonl"),
    "merged": ({"a.tsv": 'text\n"Go\nhome"\n'}, "several lines", "a.tsv, line 2"),
}


@pytest.mark.parametrize("case", NAMED)
@pytest.mark.parametrize("reader", ["host", "peer"])
def test_what_is_not_used_is_named_to_whoever_reads_it(tmp_path, caplog, case, reader):
    files, what, place = NAMED[case]
    for name, content in {"long.jsonl": LONG, **files}.items():
        write(tmp_path / "data" / name, content)
    if reader == "host":
        build(tmp_path, data='path = "data"')
    else:
        opened(*build(tmp_path, data="private = true"), private_data=tmp_path / "data")
    (message,) = caplog.messages
    assert what in message and place in message


def test_clean_data_gets_no_warning_and_other_data_gets_it_once(tmp_path, caplog):
    write(tmp_path / "a.jsonl", LONG)
    build(tmp_path, data='path = "a.jsonl"')
    assert not caplog.messages
    write(tmp_path / "a.jsonl", lines({"text": TEXT, "\x1b[2J": 1}))
    build(tmp_path, MINI_LLAMA + "\nvocabulary = 300", 'path = "a.jsonl"')  # reads the data three times
    (message,) = caplog.messages
    assert message.isprintable()


def test_endless_field_names_give_a_short_report(tmp_path, caplog):
    write(tmp_path / "a.jsonl", lines(*({"text": "Some text.", f"key{n}": 1} for n in range(500))))
    build(tmp_path, data='path = "a.jsonl"')
    assert 1 < len(caplog.messages) < 50


@pytest.mark.parametrize(
    ("data", "named"),
    [
        ('path = "text.txt"\ncolumn = "story"', "[data] column"),
        ('path = "text.txt"\ntoken_type = "uint16"', "[data] token_type"),
        ('private = true\nencoding = "cp1252"', "[data] encoding"),
        ('path = "text.txt"\nheld_out = "long.txt"', "held-out data after"),
    ],
)
def test_a_setting_that_has_no_effect_is_named(tmp_path, caplog, data, named):
    write(tmp_path / "long.txt", "word " * 300_000)
    build(tmp_path, data=data)
    assert named in caplog.text


def test_what_a_unet_does_not_use_is_named(tmp_path, caplog):
    write(tmp_path / "data/a.txt", "A caption")
    frames = [Image.new("RGB", (8, 8), colour) for colour in ("red", "blue")]
    frames[0].save(tmp_path / "data/a.gif", save_all=True, append_images=frames[1:])
    unet = 'preset = "unet-tiny"\nimage_size = 8\nwidths = [16]'
    build(tmp_path, unet, 'path = "data"')
    assert "a.txt" in caplog.text and "a.gif" in caplog.text
    write(tmp_path / "data/b.png", POINTER)
    with pytest.raises(UserError, match=r"b.png.*Git LFS"):
        build(tmp_path, unet, 'path = "data"')
