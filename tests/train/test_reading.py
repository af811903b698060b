import bz2
import gzip
import io
import json
import lzma

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from distro_swarm.protocol.errors import UserError
from distro_swarm.train import requirements as extras
from distro_swarm.train.data import decoding
from distro_swarm.train.data.reading import read_records
from distro_swarm.train.data.sources import Source, no_progress
from distro_swarm.train.data.tokenizer import Tokenizer
from distro_swarm.train.data.tokens import tokenize

DOCUMENTS = ["The café opens.", 'Tea, "cake";\nand more.']
TOKENS = "".join(text + "\0" for text in DOCUMENTS).encode()
JSONL = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in DOCUMENTS)
CSV = 'id,text\n1,The café opens.\n2,"Tea, ""cake"";\nand more."\n'


def parquet(columns):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), buffer)
    return buffer.getvalue()


def zstd(data):
    return pyarrow.compress(data, "zstd", asbytes=True)


def npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def tokens_of(*paths, tokenizer=None, progress=no_progress, context=64, **options):
    tokenizer = tokenizer or Tokenizer()
    pieces = tokenize(read_records(Source(paths, **options), progress), tokenizer, tokenizer.size, context)
    return [token for _, piece in pieces for token in piece.tolist()]


SAME = {
    "clean.jsonl": JSONL,
    "bom.jsonl": JSONL.encode("utf-8-sig"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "crlf-and-blank-lines.jsonl": "\r\n" + JSONL.replace("\n", "\r\n \r\n"),
    "crlf-inside.jsonl": JSONL.replace("\\n", "\\r\\n"),
    "UPPER.JSONL": JSONL.replace('"text"', '"Text"'),
    "empty-rows.jsonl": JSONL + '{"text": null}\n{"text": " "}',
    "a.json.gz": gzip.compress(JSONL.encode()),
    "unpacked.jsonl.gz": JSONL,
    "two-frames.jsonl.zst": b"".join(zstd(line.encode()) for line in JSONL.splitlines(True)),
    "pzstd.jsonl.zst": b"\x50\x2a\x4d\x18\0\0\0\0" + zstd(JSONL.encode()),  # a frame to skip comes first
    # One uncompressed block, in a frame that asks for the 2 GiB window of `zstd --long=31`.
    "long.jsonl.zst": b"\x28\xb5\x2f\xfd\0\xa8"
    + (len(JSONL.encode()) * 8 + 1).to_bytes(3, "little")
    + JSONL.encode(),
    "last-comma.json": "[\n" + JSONL.replace("\n", ",\n").replace("\\n", "\n") + "]",
    "jq.json": "\n".join(json.dumps({"text": text}, indent=2) for text in DOCUMENTS),
    "a.jsonl.bz2": bz2.compress(JSONL.encode()),
    "a.jsonl.xz": lzma.compress(JSONL.encode()),
    "list.json": json.dumps([{"text": text} for text in DOCUMENTS], indent=2),
    "clean.csv": CSV,
    "excel.csv": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf16.csv": CSV.encode("utf-16"),
    "semicolons.csv": 'id; Text \n1;The café opens.\n;\n\n2;"Tea, ""cake"";\nand more."',
    "title.csv": "Export of May\n\n" + CSV,
    "hint.csv": "sep=,\n" + CSV,
    "tabs.tsv": 'TEXT\tid\nThe café opens.\t1\n"Tea, ""cake"";\nand more."\t2\n',
    "a.parquet": parquet({"id": [1, 2], "Text": DOCUMENTS}),
    "ids.parquet": parquet({"input_ids": [list(TOKENS)]}),
    "ids.npy": npy(np.array(list(TOKENS), np.int32)),
    "llm-c.bin": (20240520).to_bytes(1024, "little") + np.array(list(TOKENS), "<u2").tobytes(),
}


@pytest.mark.parametrize("name", SAME)
def test_every_format_and_variation_gives_the_same_tokens(tmp_path, name):
    assert bytes(tokens_of(write(tmp_path / name, SAME[name]))) == TOKENS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_text_file_is_one_document(tmp_path, encoding, line_end):
    content = "\n \n  One café.\n\nTwo.\n\n".replace("\n", line_end).encode(encoding)
    assert bytes(tokens_of(write(tmp_path / "a.txt", content))).decode() == "  One café.\n\nTwo.\0"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-16"])
@pytest.mark.parametrize("start", ["“Go,”", "一", "BZh", "x" * 2046 + "👩"], ids=range(4))
def test_how_a_text_starts_does_not_hide_its_encoding(tmp_path, encoding, start):
    path = write(tmp_path / "a.txt", f"{start} she said.".encode(encoding))
    assert bytes(tokens_of(path)).decode() == f"{start} she said.\0"


def test_a_lone_column_may_hold_any_delimiter(tmp_path):
    assert bytes(tokens_of(write(tmp_path / "a.csv", 'text\na, b; c\n"d, e"\n'))) == b"a, b; c\0d, e\0"


def test_settings_resolve_what_a_file_leaves_open(tmp_path):
    assert bytes(tokens_of(write(tmp_path / "a.txt", b"caf\xe9"), encoding="cp1252")).decode() == "café\0"
    assert bytes(tokens_of(write(tmp_path / "a.csv", "text,body\na,b"), column="Body")) == b"b\0"
    assert tokens_of(write(tmp_path / "a.bin", b"\1\0\2\0"), token_type="uint16") == [1, 2]


def test_a_long_file_read_in_pieces_gets_the_tokens_of_the_whole(tmp_path):
    text = "".join(f"word{number % 97}  and\n\n  more é " for number in range(12_000)).strip()
    tokenizer = Tokenizer.learned_from([text[:5_000]], 300)
    whole = tokenizer.encode([text])[0].tolist()
    assert tokens_of(write(tmp_path / "a.txt", text), tokenizer=tokenizer) == [*whole, tokenizer.end]


BROKEN = {
    "cut.jsonl": (JSONL + '\n{"text": "a', "cut.jsonl, line 4, is not valid JSON"),
    "lacking.jsonl": (JSONL + '{"id": 3}', "lacking.jsonl, line 3: this record has no 'text'"),
    "number.jsonl": (JSONL + '{"text": 3}', "line 3: 'text' holds 3"),
    "two.jsonl": ('{"text": "a", "content": "b"}', "line 1: the text could be in 'text' or 'content'"),
    "surrogate.jsonl": ('{"text": "\\ud83d"}', "line 1: the text holds half of a surrogate"),
    "role.jsonl": ('{"messages": [{"role": "asistant", "content": "a"}]}', "line 1.*unknown role 'asistant'"),
    "list.json": ('[\n{"text": "a"},\n{"text": b}\n]', "list.json, line 3, is not valid JSON"),
    "none.csv": ("id,story\n1,a", "line 1: there is no column 'text'; the columns are 'id', 'story'"),
    "two.csv": ("text,Text\na,b", "line 1: the text could be in 'text' or 'Text'"),
    "ragged.csv": (CSV + "3,a,b\n", "ragged.csv, line 5 has 3 cells"),
    "quote.csv": (CSV + '3,"a\n4,b\n', "quote.csv, line 5: the quotes do not pair up"),
    "latin.txt": (b"one\ntwo\ncaf\xe9", "latin.txt, line 3, is not UTF-8"),
    "half.txt": ("one\ntwo".encode("utf-16")[:-1], "half.txt.*(UTF-16|utf-16)"),
    "noise.txt": (b"a\0" + bytes(range(14, 200)), "noise.txt is not text"),
    "open.json": ('[\n{"text": "a"},\n', "open.json, line 2, is not valid JSON"),
    "bad.jsonl.zst": (zstd(b"a")[:4] + b"\xff" * 20, "Cannot read .*bad.jsonl.zst"),
    "picture.txt": (b"\x89PNG\0\0\0\1\2", "picture.txt is not text"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-12], "Cannot read .*cut.jsonl.gz"),
    "cut.jsonl.zst": (zstd(JSONL.encode())[:-5], "Cannot read .*cut short"),
    "bad.parquet": (b"PAR1 nonsense", "bad.parquet is not valid Parquet"),
    "floats.npy": (npy(np.ones(3)), "does not hold rows of token ids"),
    "pickled.npy": (npy(np.array([{}])), "does not hold rows of token ids"),
    "cut.npy": (npy(np.arange(9))[:-8], "cut.npy is cut short"),
    "large.npy": (npy(np.array([1, 256])), "holds the token id 256"),
    "raw.bin": (b"\1\0\2\0", "token_type"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_named_with_its_line(tmp_path, name):
    content, message = BROKEN[name]
    with pytest.raises(UserError, match=message):
        tokens_of(write(tmp_path / name, content))


def test_an_overlong_record_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_RECORD_CHARS", 100)
    with pytest.raises(UserError, match="line 3, is over the limit"):
        tokens_of(write(tmp_path / "a.jsonl", JSONL + json.dumps("x" * 200)))


def test_an_overlong_json_list_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_RECORD_CHARS", 100)
    with pytest.raises(UserError, match="Convert it to JSON Lines"):
        tokens_of(write(tmp_path / "a.json", json.dumps(["text"] * 50, indent=0)))


def test_a_dolma_folder_gives_only_its_documents_and_reports_progress(tmp_path):
    size = write(tmp_path / "documents/web/0.jsonl.gz", gzip.compress(JSONL.encode())).stat().st_size
    write(tmp_path / "attributes/quality/0.jsonl", '{"id": 1, "attributes": {}}')
    write(tmp_path / "README.md", "About this data")
    write(tmp_path / ".git/HEAD", "ref")
    (tmp_path / "documents/loop").symlink_to(tmp_path)
    reports = []
    assert bytes(tokens_of(tmp_path, progress=lambda *report: reports.append(report))) == TOKENS
    assert reports[-1] == ("Reading data", size, size)


def test_files_come_in_order_once_each_without_the_binary_ones(tmp_path):
    for name in ("b.txt", "a/z.txt", "c.md"):
        write(tmp_path / name, name)
    write(tmp_path / "logo.png", b"\x89PNG\0\0\0\1")
    assert bytes(tokens_of(tmp_path, tmp_path / "b.txt")) == b"a/z.txt\0b.txt\0c.md\0"
    assert bytes(tokens_of(tmp_path / "**/*.txt")) == b"a/z.txt\0b.txt\0"


def test_a_hugging_face_data_set_is_read_by_split(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    write(tmp_path / "set/train.jsonl", '{"id": 0, "text": "other"}')
    write(tmp_path / "set/test.jsonl", JSONL)
    assert bytes(tokens_of(dataset=str(tmp_path / "set"), split="test")) == TOKENS
    with pytest.raises(UserError, match="Cannot read the data set"):
        tokens_of(dataset=str(tmp_path / "set"), split="validation")


def test_a_missing_extra_gives_its_install_line(tmp_path, monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"pyarrow.*pip install .*'pyarrow>="):
        tokens_of(write(tmp_path / "a.parquet", SAME["a.parquet"]))
