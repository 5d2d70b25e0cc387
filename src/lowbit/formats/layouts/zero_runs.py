"""Detecting zeros in a quantized layer that its other tensors contradict, even if they cover whole rows.

A pruned weight has a code equal to its zero point, or a zero scale over constant codes.
"""

from dataclasses import replace

import numpy as np

from lowbit.core.arrays import ceil_div
from lowbit.core.errors import LowbitError
from lowbit.core.weight import Weight, WeightRef
from lowbit.formats.layouts.reader import LayerTensors, StoredLayer
from lowbit.formats.safetensors.holes import BLOCK_BYTES

_SCALE_SUFFIXES = ("scales", "weight_scale", "weight_scale_inv")
_PACKED_SUFFIXES = ("qweight", "weight_packed")
_WORD_BYTES = 4
_NUM_SAMPLED_ROWS = 16
_NUM_SAMPLED_WORDS = 256
_MAX_DEGENERATE_LEVELS = 3  # dividing by a zero scale gives NaN or either infinity


def add_zero_run_checks(ref: WeightRef, layer: StoredLayer, tensors: LayerTensors) -> WeightRef:
    """Return `ref` with validation on load. It reuses the store's scan, so a layer without zeros costs no reads."""

    def load_slice(rows: range, columns: range) -> Weight:
        weight = ref.load_slice(rows, columns)
        for suffix in filter(tensors.has_tensor, _SCALE_SUFFIXES):
            _check_scales(weight, layer, tensors, suffix)
        for suffix in filter(tensors.has_tensor, _PACKED_SUFFIXES):
            _check_packed_codes(layer, tensors, suffix)
        return weight

    return ref if layer.scheme.kind == "float" else replace(ref, load_slice=load_slice)


def _check_scales(weight: Weight, layer: StoredLayer, tensors: LayerTensors, suffix: str) -> None:
    """Raise if all of the layer's scales, or a block of them, are zero while their codes vary."""
    if weight.scales is None or not weight.scales.size:
        return
    has_zero_run = bool(tensors.store.list_zero_runs(tensors.get_tensor_name(suffix)))
    if not has_zero_run and weight.scales[0, 0] != 0:
        return
    scales = layer.read_scales()
    assert scales is not None
    num_zeros = np.count_nonzero(scales == 0)
    if num_zeros < scales.size and not (has_zero_run and num_zeros * scales.itemsize >= BLOCK_BYTES):
        return
    is_zero = weight.scales == 0
    rows = np.flatnonzero(is_zero.any(axis=1))
    sampled_rows = rows[:: ceil_div(len(rows), _NUM_SAMPLED_ROWS) or 1]
    unit_scales = np.ones((1, is_zero.shape[1]), np.float32)
    groups = weight.get_input_groups()
    num_varying = 0
    for row in sampled_rows:
        codes = replace(weight.slice_rows(row, row + 1), scales=unit_scales, zeros=None).dequantize()[0]
        num_varying += len(np.unique(codes[is_zero[row, groups]])) > _MAX_DEGENERATE_LEVELS
    if 2 * num_varying > len(sampled_rows):
        raise _make_error(tensors, suffix, "over codes that vary")


def _check_packed_codes(layer: StoredLayer, tensors: LayerTensors, suffix: str) -> None:
    """Raise if a block of zero words decodes to the most negative level, and not to the value 0."""
    name = tensors.get_tensor_name(suffix)
    runs = tensors.store.list_zero_runs(name)
    scales = layer.read_scales() if runs else None
    if scales is None or (scales == scales[0, 0]).all():  # a constant matrix may have only the code 0
        return
    zeros = layer.read_zeros()
    groups = layer.read_group_index()
    if groups is None:
        groups = np.arange(tensors.columns) // min(layer.scheme.group_size or tensors.columns, tensors.columns)
    num_words = tensors.count_values(suffix)
    row_words = tensors.store.get_entry(name).shape[-1]
    first_word = tensors.stack_index * num_words
    for run in runs:
        start, stop = np.clip(np.array(run) // _WORD_BYTES - first_word, 0, num_words)
        if (stop - start) * _WORD_BYTES < BLOCK_BYTES:
            continue
        indices = np.linspace(start, stop - 1, _NUM_SAMPLED_WORDS).astype(np.int64)
        major, minor = np.divmod(indices, row_words)
        if suffix == "weight_packed":  # [N, words]
            outputs, inputs = major, minor * 32 // layer.scheme.bits
        elif row_words == tensors.rows:  # GPTQ: [words, N]
            outputs, inputs = minor, major * 32 // layer.scheme.bits
        else:  # AWQ: [K, N/8]
            outputs, inputs = minor * 8, major
        sampled_groups = groups[np.minimum(inputs, tensors.columns - 1)]
        is_nonzero = scales[outputs, sampled_groups] != 0
        if zeros is not None:
            is_nonzero &= zeros[outputs, sampled_groups] != 0
        if is_nonzero.mean() > 0.5:
            raise _make_error(tensors, suffix, "where the scales and zero points are not zero")


def _make_error(tensors: LayerTensors, suffix: str, context: str) -> LowbitError:
    problem = f"has a range of zeros {context}, so the file is unfinished or damaged"
    return tensors.make_error(suffix, problem, "Copy or download it again")
