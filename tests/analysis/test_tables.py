"""Calibration data in tables, and the tools of a conversation in any kind of file."""

import csv
import json

import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from lowbit import LowbitError
from lowbit.analysis.dataset import read_windows
from lowbit.analysis.records import read_records
from lowbit.text.tokenizer import Tokenizer
from tests.support.chat_model import TOOL_TEMPLATE, write_tokenizer

TEXTS = ["First, with a comma; and more", 'A "quote"\nand a second line']
QUOTED = ['"First, with a comma; and more"', '"A ""quote""\nand a second line"']
MESSAGES = [{"role": "user", "content": "hello"}]
TOOLS = [
    {"type": "function", "function": {"name": "get_time", "description": "Now"}},
    {"type": "function", "function": {"name": "get_date"}},
]


def read_contents(path, column=None):
    return [record.content for record in read_records(path, column)]


def write_csv(path, rows, **options):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, **options).writerows(rows)


@pytest.mark.parametrize(
    ("name", "template", "column"),
    [
        ("a.csv", "id,text\n1,{}\n2,{}", None),
        ("a.CSV", "\ufeffText ;length, in words\r\n{};1,5\r\n;\r\n\r\n{};2\r\n", None),
        ("a.csv", "sep=;\nReviews of 2024;;\n\nid;text;\n1;{};\n2;{};\nTotal: 2\n", None),
        ("a.csv", "Messages\nid,text\n1,{}\n2,{}\n", None),
        ("a.csv", "id, text\n1, {}\n2, {}\n", None),
        ("a.csv", "id,text\n1,{}\nid,text\n2,{}\n", None),
        ("a.csv", "text\nFirst, with a comma; and more\n{1}\n", None),
        ("a.csv", "text,review body\nother,{}\nother,{}\n", "review body"),
        ("a.tsv", "id\ttext\n1\t{}\n2\t{}\n", None),
        ("a.txt", "row id\ttext\n1\t{}\n2\t{}\n", None),
        ("a.dat", "id|body\n1|{}\n2|{}\n", "body"),
    ],
)
def test_table_is_read_by_column(tmp_path, name, template, column):
    (tmp_path / name).write_bytes(template.format(*QUOTED).encode())
    assert read_contents(tmp_path / name, column) == TEXTS


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.text('a ,;"\t\né').filter(str.strip), max_size=5), st.sampled_from(",;\t|"))
def test_table_round_trips_any_text(tmp_path_factory, texts, delimiter):
    path = tmp_path_factory.getbasetemp() / "round_trip.csv"
    write_csv(path, [("id", "text"), *enumerate(texts)], delimiter=delimiter)
    assert read_contents(path) == texts


def test_table_cell_may_exceed_default_csv_limit(tmp_path):
    write_csv(tmp_path / "a.csv", [("id", "text"), (1, "word " * 50_000)])
    assert read_contents(tmp_path / "a.csv") == ["word " * 50_000]


@pytest.mark.parametrize("text", ["images, text, and audio\nmore", "text\nmore"])
def test_prose_is_not_taken_for_table(tmp_path, text):
    (tmp_path / "a.txt").write_text(text)
    assert read_contents(tmp_path / "a.txt") == [text]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"id,body\n1,a\n", "no header with the column 'text' or 'messages'.*'id,body'.*--text-column"),
        (b"id,type,body\n1,text,a\n2,text,b\n", "no header"),
        (b"", "no header"),
        (b"text,text\na,b\n", "line 1 has 2 columns 'text'"),
        (b'id,text\n1,"a\nb"\n2,c, d\n', "line 4 has 3 cells"),
        (b'id,text\n1,a\n2,"b\n3,c\n', "line 3 has a wrongly quoted cell"),
        (b"id,text\n1,caf\xe9\n", "line 2 is not UTF-8"),
        (b"id,messages\n1,[{'role': 'user'}]\n", "line 2, column 'messages' is not valid JSON"),
        (b'messages,tools\n"[{""role"": ""user""}]",search\n', "line 2: 'tools' must be a list"),
    ],
)
def test_bad_table_is_refused_by_line(tmp_path, content, message):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(LowbitError, match=message):
        read_contents(tmp_path / "a.csv")


@pytest.mark.parametrize("name", ["list.jsonl", "encoded.jsonl", "a.csv", "a.parquet"])
def test_tools_reach_chat_template(tmp_path, name):
    tokenizer = Tokenizer(write_tokenizer(tmp_path, chat_template=TOOL_TEMPLATE))
    (tmp_path / "list.jsonl").write_text(json.dumps({"messages": MESSAGES, "tools": TOOLS}))
    (tmp_path / "encoded.jsonl").write_text(json.dumps({"messages": MESSAGES, "tools": json.dumps(TOOLS)}))
    write_csv(tmp_path / "a.csv", [("messages", "tools"), map(json.dumps, (MESSAGES, TOOLS))])
    parquet.write_table(pyarrow.Table.from_pylist([{"messages": MESSAGES, "tools": TOOLS}]), tmp_path / "a.parquet")
    token_ids = read_windows(tmp_path / name, tokenizer, 1000, 2)[:, 1].tolist()
    expected = 'tool {"name": "get_time", "description": "Now"};tool {"name": "get_date"};<|turn|>user: hello'
    assert expected in tokenizer.decode(token_ids)
