"""The greedy token of each row of logits, against NumPy."""

from contextlib import closing

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from lowbit.core.batch import SamplingMetadata
from lowbit.graph.backend import Precision
from lowbit.graph.model_graph import LOGITS, ModelGraph
from lowbit.graph.ops import GatherRows
from tests.support.steps import CPU_BACKENDS, LoadedGraph, embed_rows, make_prompt_batch

VALUES = st.sampled_from([-0.0, 0.0, 1.0, -1.0, 2.0**127, -(2.0**127)]) | st.floats(-9, 9, width=32)


@pytest.mark.parametrize("make_backend", CPU_BACKENDS)
@settings(max_examples=40)
@given(
    logits=arrays(np.float32, st.tuples(st.just(4), st.integers(1, 70)), elements=VALUES),
    invalid_value=st.sampled_from([np.nan, np.inf, -np.inf]),
    column=st.integers(0, 69),
)
def test_sampling_returns_first_argmax_unless_row_is_not_finite(make_backend, logits, invalid_value, column):
    logits[2, column % logits.shape[1]] = invalid_value
    expected = logits.argmax(1)
    expected[2] = -1
    with closing(make_backend(Precision(True))) as backend:
        runner = LoadedGraph(ModelGraph({LOGITS: GatherRows(embed_rows(logits))}), backend).runner
        runner.submit_forward(make_prompt_batch(np.arange(4)))
        wait_for_output = runner.submit_sampling(SamplingMetadata())
        assert wait_for_output().token_ids == expected.tolist()
