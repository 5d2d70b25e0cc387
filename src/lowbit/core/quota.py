"""Hooks through which a server limits the memory and the CPU time of preparing one request."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal

WorkKind = Literal["text", "image", "video", "grammar", "download"]


class Quota:
    """This base class sets no limit. It applies to every caller but the server."""

    input_bytes = 0
    """The size of the request's body, for work whose cost is unknown until it has run."""

    def check_cancelled(self) -> None:
        """Raise if the client has disconnected."""

    def charge_bytes(self, byte_count: int) -> None:
        """Account for memory until the request, or the enclosing `temporary_charges` block, ends."""

    @contextmanager
    def temporary_charges(self) -> Iterator[None]:
        """Refund on exit what `charge_bytes` charged inside the block."""
        yield

    def run_work[Result](self, kind: WorkKind, workspace_bytes: int, work: Callable[[], Result]) -> Result:
        """Return `work()`, which needs `workspace_bytes` while it runs. It may queue behind work of the same `kind`."""
        return work()


current_quota: ContextVar[Quota] = ContextVar("current_quota")
_UNLIMITED = Quota()


def get_quota() -> Quota:
    return current_quota.get(_UNLIMITED)
