"""Real tools' checkpoints with one thing changed at random. Each runs correctly, or is refused with a `LowbitError`."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

from lowbit import LLM, LowbitError

FIXTURES = sorted(path.parent for path in (Path(__file__).parents[1] / "fixtures").glob("*/config.json"))
NUM_TRIALS = 12
EDGE_VALUES = [None, True, -1, 0, 1, 3, 2**31, 10**30, 1e-30, 1.5, float("nan"), "", "group", [], [0, 1], [[]], {}]

each_fixture = pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def iter_entries(value):
    """Yield each container within a JSON value, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from iter_entries(value[key])


def mutate_json(text, rng):
    """Return the JSON text with one entry changed or removed, and that entry's key."""
    document = json.loads(text)
    container, key = rng.choice(list(iter_entries(document)))
    old = container[key]
    if rng.random() < 0.2:
        del container[key]
    elif type(old) is int and rng.random() < 0.6:
        container[key] = rng.choice([old - 1, old + 1, old // 2, old * 2])
    else:
        container[key] = rng.choice(EDGE_VALUES)
    return json.dumps(document).encode(), key


def try_compute_logits(directory):
    try:
        with LLM(directory, dtype="float32", threads=1, max_model_len=32, max_num_seqs=1) as llm:
            return llm.logits([5, 6, 7, 8])
    except LowbitError:
        return None


def copy_fixture(fixture, directory):
    """Copy the checkpoint into `directory`, and return its logits."""
    shutil.copytree(fixture, directory, ignore=shutil.ignore_patterns("expected.*"), dirs_exist_ok=True)
    logits = try_compute_logits(directory)
    assert logits is not None
    return logits


@each_fixture
def test_mutated_config_is_refused_or_gives_valid_logits(fixture, tmp_path):
    """Another architecture may have other logits, but other quantization settings must not give other weights."""
    expected = copy_fixture(fixture, tmp_path)
    rng = random.Random(fixture.name)
    for _ in range(NUM_TRIALS):
        path = rng.choice(sorted(tmp_path.glob("*.json")))
        changed, key = mutate_json(original := path.read_bytes(), rng)
        path.write_bytes(changed)
        if (logits := try_compute_logits(tmp_path)) is not None:
            assert np.isfinite(logits).all()
            before, after = (json.loads(text).get("quantization_config") for text in (original, changed))
            regrouped = key == "group_size" or isinstance(key, int)  # 129 may make as many groups or blocks as 128
            if (path.name != "config.json" or before != after) and not regrouped:
                np.testing.assert_array_equal(logits, expected)
        path.write_bytes(original)


@each_fixture
def test_mutated_header_is_refused_or_gives_same_logits(fixture, tmp_path):
    expected = copy_fixture(fixture, tmp_path)
    rng = random.Random(fixture.name)
    (path,) = tmp_path.glob("*.safetensors")
    original = path.read_bytes()
    end = 8 + int.from_bytes(original[:8], "little")
    for _ in range(NUM_TRIALS // 2):
        header, _ = mutate_json(original[8:end], rng)
        offset = rng.randrange(end)
        rewritten = len(header).to_bytes(8, "little") + header + original[end:]
        for damaged in (rewritten, original[:offset] + rng.randbytes(1) + original[offset + 1 :]):
            path.write_bytes(damaged)
            if (logits := try_compute_logits(tmp_path)) is not None:
                np.testing.assert_array_equal(logits, expected)
