"""The log probabilities of one position."""

import struct
from collections.abc import ItemsView, Iterator, Mapping, ValuesView
from dataclasses import dataclass
from typing import override

_PACKED_ENTRY = struct.Struct("iid")  # token id, rank, log probability


@dataclass(slots=True)
class Logprob:
    """From the model's distribution before temperature, penalties and filters."""

    logprob: float
    rank: int
    """1 for the most likely token."""
    decoded_token: str | None = None


Logprobs = Mapping[int, Logprob]
"""By token id: the token at this position, then the most likely tokens in order.

The engine returns `PackedLogprobs`, and the Python API returns dictionaries with each `decoded_token`.
"""


class PackedLogprobs(Logprobs):
    """Stores 16 bytes for each entry, a tenth of what `Logprob` objects take, and builds those on access."""

    __slots__ = ("_data",)

    def __init__(self, entries: Logprobs) -> None:
        self._data = b"".join([_PACKED_ENTRY.pack(key, entry.rank, entry.logprob) for key, entry in entries.items()])

    @override
    def __len__(self) -> int:
        return len(self._data) // _PACKED_ENTRY.size

    @override
    def __iter__(self) -> Iterator[int]:
        return (token_id for token_id, _, _ in _PACKED_ENTRY.iter_unpack(self._data))

    @override
    def __getitem__(self, token_id: int) -> Logprob:
        """Search linearly. The token at this position is first."""
        for entry_id, rank, logprob in _PACKED_ENTRY.iter_unpack(self._data):
            if entry_id == token_id:
                return Logprob(logprob, rank)
        raise KeyError(token_id)

    @override
    def items(self) -> ItemsView[int, Logprob]:
        return self._unpack_entries().items()

    @override
    def values(self) -> ValuesView[Logprob]:
        return self._unpack_entries().values()

    def _unpack_entries(self) -> dict[int, Logprob]:
        return {token_id: Logprob(logprob, rank) for token_id, rank, logprob in _PACKED_ENTRY.iter_unpack(self._data)}
