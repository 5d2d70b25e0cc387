"""The server's options. docs/commands.md describes each under its flag."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class ServerOptions:
    names: Sequence[str]
    api_keys: Sequence[str] = ()
    allowed_origins: Sequence[str] = ()
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    log_stats: bool = True
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
