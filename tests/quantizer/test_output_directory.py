"""`quantize` and `convert` change only files that they wrote, and never mix two versions of a source."""

import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from lowbit import LowbitError, quantize
from lowbit.formats.source import Checkpoint
from lowbit.quantizer.convert import convert

FIXTURES = Path(__file__).parents[1] / "fixtures"
quantize_rtn = partial(quantize, scheme="w8a16", method="rtn", no_eval=True, threads=1)
COMMANDS = {
    "convert": (partial(convert, format="gptq"), "llama_awq_w4g128"),
    "copy": (partial(convert, format="awq"), "llama_awq_w4g128"),
    "quantize": (quantize_rtn, "qwen2_5_vl_float"),
}
KILLED_CONVERSION = """
import os, pathlib, sys
from lowbit.quantizer.convert import convert

source, out, method = sys.argv[1:]
original = getattr(pathlib.Path, method)
setattr(pathlib.Path, method, lambda path, to: os._exit(9) if to.name == "config.json" else original(path, to))
convert(source, out, "gptq")
"""


def read_tree(directory):
    return {path.relative_to(directory): path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def copy_source(fixture, directory):
    shutil.copytree(FIXTURES / fixture, directory, copy_function=shutil.copyfile)
    (directory / "chat_template.jinja").write_text("{{ messages }}")
    return directory


def flip_weight_bit(source):
    """Change the lowest bit in the middle of the embedding, and keep the file's size and modification time."""
    entry = Checkpoint(source).entries["model.embed_tokens.weight"]
    status = entry.path.stat()
    content = bytearray(entry.path.read_bytes())
    content[entry.start + entry.nbytes // 8 * 4] ^= 1
    entry.path.write_bytes(content)
    os.utime(entry.path, ns=(status.st_atime_ns, status.st_mtime_ns))


SOURCE_EDITS = {
    "weight": flip_weight_bit,
    "template": lambda source: (source / "chat_template.jinja").write_text("{{ messages[0] }}"),
    "added": lambda source: (source / "LICENSE").write_text("terms"),
    "removed": lambda source: (source / "chat_template.jinja").unlink(),
}


def call_once(action):
    pending = [action]
    return lambda *_: pending and pending.pop()()


def interrupt_quantize(source, output_directory):
    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        quantize_rtn(source, output_directory, progress=interrupt)


@pytest.fixture(params=COMMANDS)
def command(request, tmp_path):
    function, fixture = COMMANDS[request.param]
    return partial(function, copy_source(fixture, tmp_path / "models" / "source"))


@pytest.fixture
def source(tmp_path):
    return copy_source("qwen2_5_vl_float", tmp_path / "source")


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("build/../project", "is not empty"),
        ("project/build/..", "is not empty"),
        ("link", "is not empty"),
        ("build/../link", "is not empty"),
        ("models/link/../project", "is not empty"),
        ("build/../models/source", "is the model itself"),
        ("build/../models", "contains the model"),
    ],
)
def test_output_is_checked_after_resolving_its_path(tmp_path, monkeypatch, command, path, message):
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "README.md").write_text("user data")
    (tmp_path / "link").symlink_to("project")
    (tmp_path / "models" / "link").symlink_to("../project")
    monkeypatch.chdir(tmp_path)
    expected = read_tree(tmp_path)
    with pytest.raises(LowbitError, match=message):
        command(path)
    assert read_tree(tmp_path) == expected


@pytest.mark.parametrize("path", ["build/../new", "dangling_link", "models/source/new"])
def test_output_is_written_at_resolved_path(tmp_path, command, path):
    (tmp_path / "dangling_link").symlink_to("new")
    source_files = read_tree(command.args[0])
    command(tmp_path / "expected")
    assert read_tree(Path(command(tmp_path / path).out)) == read_tree(tmp_path / "expected")
    assert source_files.items() <= read_tree(command.args[0]).items()
    assert not (tmp_path / "build").exists()


@pytest.mark.parametrize("name", [".converting", ".lowbit-staging"])
def test_hidden_user_directory_is_preserved(tmp_path, command, name):
    (tmp_path / "out" / name).mkdir(parents=True)
    (tmp_path / "out" / name / "notes.txt").write_text("user data")
    expected = read_tree(tmp_path)
    with pytest.raises(LowbitError, match=f"contains '{name}'"):
        command(tmp_path / "out")
    assert read_tree(tmp_path) == expected


def test_file_created_during_run_is_preserved(tmp_path, command):
    path = tmp_path / "out" / "chat_template.jinja"
    with pytest.raises(LowbitError, match=r"chat_template\.jinja .* would be overwritten"):
        command(path.parent, progress=call_once(lambda: path.write_text("user data")))
    assert path.read_text() == "user data"
    path.unlink()
    command(path.parent)
    assert path.read_text() == "{{ messages }}"


@pytest.mark.parametrize("method", ["replace", "rename"], ids=["while_writing", "while_moving"])
def test_killed_conversion_preserves_user_files(tmp_path, method):
    source, output_directory = FIXTURES / "llama_awq_w4g128", tmp_path / "out"
    process = subprocess.run([sys.executable, "-c", KILLED_CONVERSION, source, output_directory, method], check=False)
    assert process.returncode == 9
    (output_directory / "README.md").write_text("user data")
    with pytest.raises(LowbitError, match=r"contains 'README\.md'"):
        convert(source, output_directory, "gptq")
    (output_directory / "README.md").unlink()
    convert(source, output_directory, "gptq")
    convert(source, tmp_path / "expected", "gptq")
    assert read_tree(output_directory) == read_tree(tmp_path / "expected")


def test_rerun_keeps_user_edits_and_restores_missing_files(tmp_path, source):
    output_directory = tmp_path / "out"
    quantize_rtn(source, output_directory)
    for name in ("README.md", ".notes.partial"):
        (output_directory / name).write_text("user data")
    expected = read_tree(output_directory)
    (output_directory / "chat_template.jinja").unlink()
    quantize_rtn(source, output_directory)
    assert read_tree(output_directory) == expected


@pytest.mark.parametrize("edit", SOURCE_EDITS)
@pytest.mark.parametrize("first_run", [quantize_rtn, interrupt_quantize], ids=["finished", "interrupted"])
def test_rerun_refuses_changed_source(tmp_path, source, first_run, edit):
    first_run(source, tmp_path / "out")
    expected = read_tree(tmp_path / "out")
    SOURCE_EDITS[edit](source)
    for dry_run in (False, True):
        with pytest.raises(LowbitError, match="differs in its source_files"):
            quantize_rtn(source, tmp_path / "out", dry_run=dry_run)
    assert read_tree(tmp_path / "out") == expected


@pytest.mark.parametrize("edit", [*SOURCE_EDITS, "truncated"])
def test_source_change_during_run_is_error(tmp_path, command, edit):
    source = command.args[0]
    backup = shutil.copytree(source, tmp_path / "backup")
    edit_source = SOURCE_EDITS.get(edit, lambda source: os.truncate(source / "model.safetensors", 100))
    with pytest.raises(LowbitError, match="changed during the run"):
        command(tmp_path / "out", progress=call_once(partial(edit_source, source)))
    assert not (tmp_path / "out" / "config.json").exists()
    shutil.rmtree(source)
    backup.rename(source)
    command(tmp_path / "out")
    command(tmp_path / "expected")
    assert read_tree(tmp_path / "out") == read_tree(tmp_path / "expected")


def test_run_without_source_digest_is_never_reused(tmp_path, source):
    quantize_rtn(source, tmp_path / "finished")
    interrupt_quantize(source, tmp_path / "interrupted")
    for path in tmp_path.glob("*/quantization.json"):
        record = json.loads(path.read_text())
        del record["job"]["source_files"]
        path.write_text(json.dumps(record))
    flip_weight_bit(source)
    with pytest.raises(LowbitError, match="finished run that recorded no 'source_files' digest"):
        quantize_rtn(source, tmp_path / "finished")
    quantize_rtn(source, tmp_path / "interrupted")
    quantize_rtn(source, tmp_path / "expected")
    assert read_tree(tmp_path / "interrupted") == read_tree(tmp_path / "expected")
