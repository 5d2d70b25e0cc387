"""`lowbit serve`"""

import argparse
import json
import os
import re
import signal
import sys
import time
from typing import Any

from lowbit.cli.flags import add_model_flags, get_model_name, load_llm
from lowbit.core.errors import LowbitError
from lowbit.server.listener import check_certificate, listen
from lowbit.server.options import ServerOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flag = parser.add_argument_group("server").add_argument
    list_options: dict[str, Any] = {"nargs": "+", "action": "extend"}
    add_flag("--host", default="127.0.0.1", help="default: 127.0.0.1; 0.0.0.0 serves other machines too")
    add_flag("--port", type=int, default=8000, help="default: 8000; 0 takes any free one")
    add_flag("--served-model-name", metavar="NAME", help="what clients call it (default: MODEL)", **list_options)
    add_flag("--api-key", metavar="KEY", help="keys to require (default: $VLLM_API_KEY)", **list_options)
    add_flag(
        "--allowed-origins", metavar="ORIGIN", help="sites whose pages may call it (default: none)", **list_options
    )
    add_flag("--ssl-certfile", metavar="FILE", help="serve HTTPS with this PEM certificate")
    add_flag("--ssl-keyfile", metavar="FILE", help="its key, if that is in another file")
    add_flag("--tool-call-parser", metavar="NAME", help="the tool call format (default: from the chat template)")
    add_flag("--reasoning-parser", metavar="NAME", help="the reasoning format (default: from the chat template)")
    add_flag("--disable-log-stats", action=argparse.BooleanOptionalAction, help="log no status line")
    add_flag("--config", metavar="FILE", help="YAML with more flags, as in `port: 80`; the command line wins")
    add_model_flags(parser)


def run(args: argparse.Namespace) -> None:
    options = ServerOptions(
        names=args.served_model_name or [get_model_name(args)],
        api_keys=_read_api_keys(args),
        allowed_origins=[origin for text in args.allowed_origins or () for origin in _parse_origins(text)],
        tool_call_parser=args.tool_call_parser,
        reasoning_parser=args.reasoning_parser,
        log_stats=not args.disable_log_stats,
        ssl_certfile=args.ssl_certfile,
        ssl_keyfile=args.ssl_keyfile,
    )
    from lowbit.parallel.launch import get_torchrun_rank

    if not args.host:  # a socket would bind to every address
        raise LowbitError("--host is empty. Give 127.0.0.1 for this machine only, or 0.0.0.0 for all.")
    if args.ssl_certfile is not None or args.ssl_keyfile is not None:
        check_certificate(args.ssl_certfile, args.ssl_keyfile)

    rank = get_torchrun_rank()
    if rank and rank < int(os.environ["LOCAL_WORLD_SIZE"]):
        for number in (signal.SIGINT, signal.SIGTERM):  # rank 0 gets them too, and needs this rank while it drains
            signal.signal(number, signal.SIG_IGN)
    if args.node_rank or rank:
        load_llm(args)  # only rank 0 listens; the other ranks run as workers here, and then exit

    with listen(args.host, args.port) as listener:
        start = time.perf_counter()
        from lowbit.server.process import serve
        from lowbit.text.parsers.syntax import OutputSyntax

        OutputSyntax.detect(
            None, options.tool_call_parser, options.reasoning_parser
        )  # a wrong name fails before loading
        imported = time.perf_counter()
        with load_llm(args) as llm:
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # SIGTERM is a normal shutdown
            serve(llm, listener, options, {"imports": imported - start, "model": time.perf_counter() - imported})


def _read_api_keys(args: argparse.Namespace) -> list[str]:
    """Return the API keys. A blank key is an error: it is usually an unset variable, and would disable the check."""
    source, keys = "--api-key", args.api_key
    if keys is None:
        if "VLLM_API_KEY" not in os.environ:
            return []
        source, keys = "VLLM_API_KEY", [os.environ["VLLM_API_KEY"]]
    keys = [key.strip() for key in keys]
    if not keys or not all(key and key.isascii() and key.isprintable() for key in keys):
        raise LowbitError(
            f"{source} is empty or not printable ASCII. Set it to a key, or remove it to serve without authentication."
        )
    return list(keys)


def _parse_origins(text: str) -> list[str]:
    """Parse one origin, or vLLM's JSON list of origins."""
    try:
        origins = json.loads(text) if text.lstrip().startswith("[") else [text]
    except (ValueError, RecursionError):
        origins = [text]
    for origin in origins:
        if not isinstance(origin, str) or not re.fullmatch(r"\*|[a-zA-Z][\w+.-]*://[^/\s*]+/?", origin):
            raise LowbitError(f"--allowed-origins takes * or sites like https://example.com, not {origin!r:.80}.")
    return [origin.rstrip("/").lower() for origin in origins]
