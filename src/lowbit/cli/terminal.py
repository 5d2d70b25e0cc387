"""Safe terminal output of untrusted text."""

import io
import logging
import sys

# Control characters other than tab and line feed, and bidirectional overrides.
_UNSAFE_CODE_POINTS = [*range(9), *range(11, 32), *range(0x7F, 0xA0), *range(0x202A, 0x202F), *range(0x2066, 0x206A)]
_ESCAPES = {code: ascii(chr(code))[1:-1] for code in _UNSAFE_CODE_POINTS} | {ord("\r"): ""}


def escape_control_characters(text: str) -> str:
    """Return `text` with its control characters escaped, as in `\\x1b`. Chunks of a text may be escaped separately."""
    return text.translate(_ESCAPES)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        return level + escape_control_characters(super().format(record))


def set_up_streams() -> None:
    """Send logs to standard error, and make pipes use UTF-8 in any locale, with no encoding errors."""
    for stream, encoding, errors in ((sys.stdin, "utf-8-sig", "replace"), (sys.stdout, "utf-8", "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=None if stream.isatty() else encoding, errors=errors)
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logging.basicConfig(handlers=[handler])
    logging.getLogger("huggingface_hub").propagate = False  # it installs a handler itself
    logging.getLogger("lowbit").setLevel(logging.INFO)
