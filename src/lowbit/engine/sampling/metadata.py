"""The sampling parameters of a step, for a runner that samples on its device."""

from collections.abc import Sequence

from lowbit.core.batch import RowSampling, SamplingMetadata
from lowbit.engine.generation import Completion
from lowbit.engine.scheduler import Chunk


def make_sampling_metadata(chunks: Sequence[Chunk[Completion]]) -> SamplingMetadata:
    rows: list[RowSampling] = []
    host_rows: list[int] = []
    for completion, _, stop, num_rows in chunks:
        sampler = completion.sampler
        if completion.state.needs_logits or not sampler.uses_runner_token:
            host_rows += range(len(rows), len(rows) + num_rows)
        if num_rows == 1:  # a decode, where a comprehension would double the cost
            rows.append(sampler.get_row_sampling(stop))
        else:
            rows += [sampler.get_row_sampling(position + 1) for position in range(stop - num_rows, stop)]
    return SamplingMetadata(rows, host_rows, chunks[0][0].sampler.num_token_ids)
