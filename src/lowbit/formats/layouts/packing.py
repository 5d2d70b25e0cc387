"""Conversion of other tools' packed integers to `Weight`'s packing, on whole words and in cache-sized chunks."""

from collections.abc import Callable, Iterator

import numpy as np

from lowbit.core.arrays import Array, ceil_div, pack_fields, unpack_fields

AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)
"""The column, of eight, that each field of an AWQ word holds."""

_CHUNK_WORDS = 1 << 16


def get_field_bits(bits: int) -> int:
    """Return the size of the field that holds a code of `bits` bits in memory."""
    return 4 if bits <= 4 else 8


def count_words(num_codes: int, bits: int) -> int:
    return ceil_div(num_codes * bits, 32)


def widen_codes(words: Array, bits: int, num_codes: int) -> Array:
    """Repack rows of `num_codes` densely packed codes into fields of `get_field_bits`. 4 and 8 bits are not copied."""
    words = words.view(np.uint32)
    if bits == get_field_bits(bits):
        return words
    num_words = count_words(num_codes, 4)
    widened = np.empty((len(words), num_words), np.uint32)
    for rows in _split_rows(*widened.shape):
        # Eight codes fill `bits` bytes. Load a word from each such run, then move its codes apart, half at a time.
        octets = np.pad(np.ascontiguousarray(words[rows]).view(np.uint8), [(0, 0), (0, 8)])
        runs: Array = np.ndarray((len(octets), num_words), np.uint32, octets, strides=(octets.strides[0], bits))
        for span, mask_multiplier in ((4, 0x1), (2, 0x1_0001), (1, 0x0101_0101)):
            mask = (2 ** (span * bits) - 1) * mask_multiplier
            runs = (runs & mask) | (runs >> span * bits & mask) << 4 * span
        widened[rows] = runs
    return widened


def read_packed_columns(read_words: Callable[[range], Array], bits: int, columns: range) -> Array:
    """Return `widen_codes` for a range of columns. `read_words` reads a range of each row's densely packed words."""
    first_column = columns.start - columns.start % 32  # starts a word for any `bits`
    words = read_words(range(count_words(first_column, bits), count_words(columns.stop, bits)))
    widened = widen_codes(words, bits, columns.stop - first_column)
    return widened[:, count_words(columns.start - first_column, get_field_bits(bits)) :]


def unpack_codes(words: Array, bits: int, num_codes: int) -> Array:
    """Return rows of `num_codes` densely packed codes as uint8."""
    return unpack_fields(widen_codes(words, bits, num_codes), get_field_bits(bits), num_codes)


def pack_signed(values: Array, bits: int) -> Array:
    """Pack int8 [N, K] values that fit in `bits` bits into fields offset by `2 ** (bits - 1)`."""
    field_bits = get_field_bits(bits)
    words = np.empty((len(values), count_words(values.shape[1], field_bits)), np.uint32)
    for rows in _split_rows(*words.shape):
        words[rows] = pack_fields(values[rows].view(np.uint8) + np.uint8(2 ** (bits - 1)), field_bits)
    return words


def unpack_signed(words: Array, num_codes: int) -> Array:
    """Return rows of `num_codes` 8-bit fields as int8, without their offset."""
    return (np.ascontiguousarray(words).view(np.uint8)[:, :num_codes] ^ np.uint8(128)).view(np.int8)


def transpose_awq(words: Array) -> Array:
    """Convert AWQ's uint32 [K, N/8], packed along N, to [N, ceil(K/8)], packed along K."""
    if num_missing := -len(words) % 8:
        words = np.pad(words, [(0, num_missing), (0, 0)])
    tiles = words.reshape(-1, 8, words.shape[1])
    result = np.empty((len(tiles), words.shape[1], 8), np.uint32)
    for chunk in _split_rows(len(tiles), tiles[0].size):
        # Eight words of consecutive inputs are an 8x8 matrix of nibbles. Swap its off-diagonal blocks of 4, 2 and 1.
        planes = tiles[chunk].transpose(1, 0, 2).copy()
        for span, mask in ((4, 0x0000_FFFF), (2, 0x00FF_00FF), (1, 0x0F0F_0F0F)):
            upper, lower = planes.reshape(4 // span, 2, -1).transpose(1, 0, 2)
            difference = upper >> 4 * span
            difference ^= lower
            difference &= mask
            lower ^= difference
            difference <<= 4 * span
            upper ^= difference
        for plane, column in zip(planes, AWQ_ORDER, strict=True):
            result[chunk, :, column] = plane
    return result.reshape(len(tiles), -1).T


def _split_rows(num_rows: int, words_per_row: int) -> Iterator[slice]:
    step = ceil_div(_CHUNK_WORDS, words_per_row)
    return (slice(start, start + step) for start in range(0, num_rows, step))
