import json
import tracemalloc

import numpy as np
import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from lowbit import LowbitError
from lowbit.analysis import records
from lowbit.analysis.dataset import read_windows
from lowbit.analysis.records import read_records
from lowbit.text.tokenizer import Tokenizer
from tests.support.chat_model import CORPUS, write_tokenizer

LINES = CORPUS.splitlines()
CHAT = [{"role": "user", "content": "hello"}, {"role": "assistant", "content": "world"}]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer(write_tokenizer(tmp_path_factory.mktemp("tokenizer")))


def test_chunked_text_has_same_tokens_as_full_text(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(records, "_CHUNK_CHARACTERS", 50)
    path = tmp_path / "a text.txt"
    path.write_bytes((CORPUS * 3).replace("\n", "\r\n").encode("utf-8-sig"))
    windows = read_windows(path, tokenizer, 12, 21)
    assert (windows[:, 0] == tokenizer.bos_token_id).all()
    assert windows[:, 1:].ravel().tolist() == tokenizer.encode(CORPUS * 3, add_special_tokens=False)[:240]


def test_read_windows_is_equal_across_file_formats(tokenizer, tmp_path):
    rows = [{"text": line, "messages": None} for line in LINES] + [{"text": None, "messages": CHAT}] * 3
    (tmp_path / "a.jsonl").write_text("\n\n".join(map(json.dumps, rows)))
    (tmp_path / "lines.json").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "b.JSON").write_text(json.dumps(rows, indent=1), "utf-8-sig")
    (tmp_path / "bare.json").write_text(json.dumps([*LINES, CHAT, CHAT, CHAT]))
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "c.parquet")
    first, *others = (read_windows(path, tokenizer, 100, 8) for path in tmp_path.iterdir())
    text = tokenizer.decode(first[:, 1:].ravel().tolist())
    assert f"{LINES[0]}</s>{LINES[1]}" in text
    assert "<|turn|>user: hello</s>" in text
    for windows in others:
        np.testing.assert_array_equal(windows, first)


def test_read_records_uses_messages_if_text_is_empty(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": "", "messages": CHAT}))
    assert [record.content for record in read_records(tmp_path / "a.jsonl")] == [CHAT]


@settings(max_examples=40, deadline=None)
@given(st.lists(st.text(max_size=20), max_size=6), st.sampled_from([None, 0, 3]), st.integers(1, 9))
def test_json_list_is_independent_of_chunk_size(tmp_path_factory, texts, indent, step):
    path = tmp_path_factory.getbasetemp() / "cut.json"
    path.write_text(json.dumps([{"body": text} for text in texts], indent=indent))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(records, "_CHUNK_CHARACTERS", step)
        assert [record.content for record in read_records(path, "body")] == texts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": \n', "line 3 is not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}\n', r"line 2 has no 'text' or 'messages', only \['body'\]"),
        ("a.jsonl", b'{"text": "a"}\n{"text": 4}\n', "line 2 holds 4"),
        ("a.jsonl", b'"a"\n[{"role": "king", "content": "a"}]', "line 2: .*king"),
        ("a.jsonl", b'"a"\n"\\ud800"', "line 2: .*surrogate"),
        ("a.jsonl", b'[{"role": "user", "content": [{"type": "image"}]}]', "line 1: It has an image"),
        ("a.jsonl", b"[" * 100_000, "line 1 is not valid JSON"),
        ("a.json", b'[\n"a",\n"b"\n"c"]', "line 4 is not valid JSON"),
        ("a.json", b'[\n"a",\n{"text":\n}]', "line 4 is not valid JSON"),
        ("a.json", b'["a",\n{"id": ' + b"1" * 5000 + b"}]", "line 2"),
        ("a.json", b"[" * 100_000, "line 1 is not valid JSON: It is nested"),
        ("a.json", b'["a",\n"b"', "line 2 is not valid JSON"),
        ("a.json", b'["a",\n"\\ud800"]', "line 2: .*surrogate"),
        ("a.json", b'["a",\n{\n"text": 4\n}]', "line 2 holds 4"),
        ("a.json", b'["a"]\n["b"]', "line 2 is not valid JSON: Extra data"),
        ("a.jsonl", b'{"text": null, "id": 1}', r"no 'text' or 'messages', only \['id'\]"),
        ("a.txt", b"one\ntwo\nthr\xe9e", "line 3 is not UTF-8"),
        ("a.parquet", b"PAR1", "not a valid Parquet file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_record_error_names_location(tokenizer, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(LowbitError, match=message):
        read_windows(tmp_path / name, tokenizer, 10, 64)


@pytest.mark.parametrize(("name", "start", "item"), [("a.txt", "", "a b "), ("a.json", "[", '"a b",')])
def test_read_windows_bounds_memory_for_large_file(tokenizer, tmp_path, name, start, item):
    with (tmp_path / name).open("w") as file:
        file.write(start + item * 50_000)
        file.truncate(100_000_000)
    tracemalloc.start()
    shape, peak_bytes = read_windows(tmp_path / name, tokenizer, 4, 64).shape, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert shape == (4, 64)
    assert peak_bytes < 5_000_000


@pytest.mark.parametrize("content", ["", " \n", "[]", "[\n]\n"])
def test_empty_json_file_has_no_records(tmp_path, content):
    (tmp_path / "a.json").write_text(content)
    assert list(read_records(tmp_path / "a.json")) == []


def test_json_numbers_are_python_numbers(tmp_path):
    tools = [{"default": 0.1, "maximum": 2**70}]
    (tmp_path / "a.json").write_text(json.dumps([{"messages": CHAT, "tools": tools}]))
    [record] = read_records(tmp_path / "a.json")
    assert json.dumps(record.tools) == json.dumps(tools)


def test_json_length_limit_applies_to_each_record(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "_CHUNK_CHARACTERS", 10)
    monkeypatch.setattr(records, "MAX_RECORD_CHARACTERS", 100)
    (tmp_path / "a.json").write_text(json.dumps(["a" * 80] * 5 + ["b" * 120]))
    reader = read_records(tmp_path / "a.json")
    assert [next(reader).content for _ in range(5)] == ["a" * 80] * 5
    with pytest.raises(LowbitError, match="record of over 100 characters"):
        next(reader)


@pytest.mark.parametrize("name", ["c4-train.00000-of-01024", "d.jl", "d.jsonl.txt"])
@pytest.mark.parametrize("texts", [["one"], ['a "quote"\n', "é"], ["long " * 100_000, "short"], ["short"] * 20_000])
@pytest.mark.parametrize("column", [None, "body"])
def test_read_records_detects_json_lines_with_any_suffix(tmp_path, name, texts, column):
    lines = [json.dumps({"id": 1, column or "text": text}) for text in texts]
    (tmp_path / name).write_text("\r\n".join(lines), "utf-8-sig")
    assert [record.content for record in read_records(tmp_path / name, column)] == texts


@pytest.mark.parametrize(
    "text",
    ['{"text": "a"}\nis a record.', '{"a": 1} is JSON.', "[1]\n[2]\n", "{{Infobox}}\n", '"Yes."\n"No."\n', "{\n}\n"],
)
def test_read_records_keeps_text_that_resembles_json(tmp_path, text):
    (tmp_path / "a.txt").write_text(text)
    assert "".join(record.content for record in read_records(tmp_path / "a.txt")) == text


def test_read_records_refuses_detected_json_lines_without_text_column(tmp_path):
    (tmp_path / "a.txt").write_text('{"body": "a"}\n{"body": "b"}\n')
    with pytest.raises(LowbitError, match=r"line 1 has no 'text'.*--text-column"):
        list(read_records(tmp_path / "a.txt"))
