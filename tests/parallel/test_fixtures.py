"""Real ranks against one process, for checkpoints that real quantizers wrote."""

import functools
import json
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import pytest

from tests.models import test_fixtures, test_vision_fixtures
from tests.parallel import ranks
from tests.support.steps import relative_error

FAST_BOUNDS = test_fixtures.FAST_BOUNDS | test_vision_fixtures.FAST_BOUNDS
DEEPSEEK = [name for name in FAST_BOUNDS if "deepseek" in name]
THREE_HEADS = [name for name in FAST_BOUNDS if not any(word in name for word in ("_vl_", "gptq_v2", "gptq_w8"))]


class Case(NamedTuple):
    name: str
    dtype: str
    backend: str = "cpu"
    enable_expert_parallel: bool = False


@functools.cache
def compute_expected_logits(name, dtype, backend):
    return ranks.compute_logits(test_fixtures.FIXTURES / name, dtype=dtype, backend=backend)


def run_with_torchrun(jobs, num_tensor_ranks, num_stages, output_directory):
    """Return the logits for each pair of a model directory and its settings."""
    sizes = {"tensor_parallel_size": num_tensor_ranks, "pipeline_parallel_size": num_stages}
    encoded_jobs = json.dumps([(str(directory), settings | sizes) for directory, settings in jobs])
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command += [f"--nproc-per-node={num_tensor_ranks * num_stages}", ranks.__file__, encoded_jobs, output_directory]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr
    return [np.load(output_directory / f"{index}.npy") for index in range(len(jobs))]


@pytest.mark.parametrize(("num_tensor_ranks", "num_stages"), [(2, 1), (1, 2), (2, 2), (3, 1)])
def test_ranks_match_one_process_on_fixtures(num_tensor_ranks, num_stages, tmp_path):
    names = THREE_HEADS if num_tensor_ranks == 3 else FAST_BOUNDS
    cases = [Case(name, dtype) for name in names for dtype in ("float32", "auto")]
    cases += [Case(name, "float32", backend, True) for name in DEEPSEEK for backend in ("cpu", "torch")]
    cases += [Case(name, "float32", "torch") for name in names if "actorder" in name or "vl_ct" in name]
    jobs = [
        (test_fixtures.FIXTURES / name, dict(zip(Case._fields[1:], values, strict=True))) for name, *values in cases
    ]
    for case, logits in zip(cases, run_with_torchrun(jobs, num_tensor_ranks, num_stages, tmp_path), strict=True):
        expected = compute_expected_logits(case.name, case.dtype, case.backend)
        if num_tensor_ranks == 1 and case.backend == "cpu":
            assert np.array_equal(logits, expected), case
        elif case.dtype == "float32":
            assert relative_error(logits, expected) < 1e-4, case
        else:
            assert np.median(relative_error(logits, expected, axis=-1)) < FAST_BOUNDS[case.name], case
