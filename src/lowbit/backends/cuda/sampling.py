"""Choosing tokens where the logits are, so that a step sends the host little more than their ids."""

import numpy as np
import torch
from triton import next_power_of_2

from lowbit.backends.cuda.kernels import sampling as kernels
from lowbit.backends.cuda.target import Target
from lowbit.core.arrays import ceil_div
from lowbit.core.batch import SamplingMetadata

_CHUNK = 4096


def choose_tokens(target: Target, logits: torch.Tensor, metadata: SamplingMetadata, tokens: torch.Tensor) -> None:
    """Write a token for each row of `logits` to the int32 `tokens`, or -1 if the row is not finite."""
    row_count, vocabulary = logits.shape
    num_token_ids = min(metadata.num_token_ids or vocabulary, vocabulary)
    block = min(next_power_of_2(vocabulary), _CHUNK)
    summaries = target.empty(row_count, ceil_div(vocabulary, block), 3, dtype=torch.float32)
    settings = None
    if metadata.rows and any(row.temperature for row in metadata.rows):
        rows = [row if row.top_k <= vocabulary else row._replace(top_k=0) for row in metadata.rows]
        settings = target.send(np.array(rows, np.float64))
    sizes = {"VOCABULARY": vocabulary, "BLOCK": block}
    target.launch(
        kernels.summarize_chunks, tuple(summaries.shape[:2]), logits, summaries, num_token_ids, **sizes, num_warps=8
    )
    target.launch(
        kernels.choose_tokens, (row_count,), logits, summaries, settings, tokens, num_token_ids, **sizes,
        num_warps=1 if settings is None else 16,
    )  # fmt: skip
