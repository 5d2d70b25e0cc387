"""Writing a model beside another run, on a full disk, and after being killed."""

import errno
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from lowbit import LowbitError, quantize
from lowbit.quantizer.convert import convert

FIXTURES = Path(__file__).parents[1] / "fixtures"
AWQ = FIXTURES / "llama_awq_w4g128"
JOBS = {
    "convert": partial(convert, AWQ, format="gptq"),
    "quantize": partial(quantize, FIXTURES / "qwen2_5_vl_float", scheme="w8a16", method="rtn", no_eval=True),
}
KILLED_WHILE_MOVING = """
import os, pathlib, sys
from lowbit.quantizer.convert import convert

rename = pathlib.Path.rename
pathlib.Path.rename = lambda path, to: os._exit(9) if to.name == "config.json" else rename(path, to)
convert(*sys.argv[1:], "gptq")
"""


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.fixture(scope="module")
def expected_files(tmp_path_factory):
    return {name: read_files(Path(job(out=tmp_path_factory.mktemp(name)).out)) for name, job in JOBS.items()}


@pytest.mark.parametrize("name", JOBS)
def test_concurrent_run_is_refused_without_affecting_first(tmp_path, expected_files, name):
    refusals = []

    def start_second_run(*_):
        with pytest.raises(LowbitError, match="Another lowbit is writing to") as refusal:
            JOBS[name](out=tmp_path)
        refusals.append(refusal)

    JOBS[name](out=tmp_path, progress=start_second_run)
    assert refusals
    assert read_files(tmp_path) == expected_files[name]
    assert not [file for file in expected_files[name] if file.startswith(".")]


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.parametrize("files", [0, 1, 3])
def test_run_reports_full_disk_and_succeeds_on_retry(tmp_path, expected_files, name, files):
    remaining_writes = iter(range(files))

    def sync(_):
        if next(remaining_writes, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", sync)
        with pytest.raises(LowbitError, match=r"Cannot write .*No space left.*Free some"):
            JOBS[name](out=tmp_path / "out")
    JOBS[name](out=tmp_path / "out")
    assert read_files(tmp_path / "out") == expected_files[name]


def test_convert_reruns_after_kill_during_publishing(tmp_path, expected_files):
    assert subprocess.run([sys.executable, "-c", KILLED_WHILE_MOVING, AWQ, tmp_path], check=False).returncode == 9
    assert list(tmp_path.glob("*.safetensors"))
    (tmp_path / "user.txt").touch()
    with pytest.raises(LowbitError, match=r"is not empty: it contains 'user\.txt'"):
        JOBS["convert"](out=tmp_path)
    (tmp_path / "user.txt").unlink()
    JOBS["convert"](out=tmp_path)
    assert read_files(tmp_path) == expected_files["convert"]


def test_quantize_keeps_output_if_scoring_lacks_memory(tmp_path, monkeypatch, expected_files):
    monkeypatch.setattr("lowbit.api.sizing.get_available_memory", lambda: 50_000_000)
    with pytest.raises(LowbitError, match=r"is written, but .* Scoring needs 0\.1\d GB of memory, and 50 MB"):
        JOBS["quantize"](out=tmp_path, no_eval=False)
    assert read_files(tmp_path) == expected_files["quantize"]


@pytest.mark.parametrize("name", JOBS)
def test_source_directory_is_not_modified(tmp_path, name):
    def get_modification_times():
        return {path: path.stat().st_mtime_ns for path in (model, *model.iterdir())}

    model = JOBS[name].args[0]
    before = get_modification_times()
    JOBS[name](out=tmp_path)
    assert get_modification_times() == before
