"""The server process: the start-up summary, the uvicorn server and the graceful shutdown."""

import asyncio
import gc
import logging
import socket
import time
from collections.abc import Callable

import psutil
import uvicorn

from lowbit.api.llm import LLM
from lowbit.core.errors import LowbitError
from lowbit.server.app import create_app
from lowbit.server.connection import make_protocol, raise_descriptor_limit
from lowbit.server.dispatcher import Dispatcher
from lowbit.server.errors import HttpError
from lowbit.server.listener import BACKLOG, get_url, is_loopback
from lowbit.server.options import ServerOptions

logger = logging.getLogger("lowbit")

DRAIN_SECONDS = 25
"""Less than the 30 that Kubernetes allows by default."""


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, dispatcher: Dispatcher, get_failure: Callable[[], str | None]) -> None:
        super().__init__(config)
        self._dispatcher = dispatcher
        self._get_failure = get_failure

    async def on_tick(self, counter: int) -> bool:
        if cause := self._get_failure():
            self._dispatcher.fail_all(HttpError(500, cause))
            self.config.timeout_graceful_shutdown = 2
            return True
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if not self._get_failure():
            logger.info("Stopping. Requests in progress have %d seconds to finish.", DRAIN_SECONDS)
        shutdown_error = HttpError(503, "The server is stopping. Send the request again.")
        asyncio.get_running_loop().call_later(DRAIN_SECONDS, self._dispatcher.fail_all, shutdown_error)
        await super().shutdown(sockets)


def serve(llm: LLM, listener: socket.socket, options: ServerOptions, phases: dict[str, float]) -> None:
    """Serve until SIGINT or SIGTERM, which is then raised again. `phases` has the seconds of each start-up phase."""
    start = time.perf_counter()
    loopback = is_loopback(listener)
    app = create_app(llm, options, loopback=loopback)
    config = uvicorn.Config(
        app,
        log_config=None,
        log_level="warning",
        access_log=False,
        http=make_protocol(raise_descriptor_limit()),  # on h11, since httptools would take headers of any size
        ws="none",
        backlog=BACKLOG,
        timeout_graceful_shutdown=DRAIN_SECONDS + 2,
        ssl_certfile=options.ssl_certfile,
        ssl_keyfile=options.ssl_keyfile,
    )
    config.load()
    gc.freeze()  # otherwise each full collection traverses every imported module while the engine waits

    phases = {**phases, "routes": time.perf_counter() - start}
    times = ", ".join(f"{name} {seconds:.1f} s" for name, seconds in phases.items())
    memory = psutil.Process().memory_info().rss
    logger.info("Ready in %.1f s (%s), holding %.2f GB of memory", sum(phases.values()), times, memory / 1e9)
    if loopback:
        audience = "to this machine only; --host 0.0.0.0 opens it to others"
    else:
        audience = (
            "to whoever has the key" if options.api_keys else "to anyone who can reach it; --api-key asks for a key"
        )
    url = get_url(listener, "https" if options.ssl_certfile else "http")
    logger.info("Serving %s at %s/v1 %s. The chat page is at %s/", options.names[0], url, audience, url)
    _Server(config, app.state.dispatcher, llm.client.get_failure).run([listener])
    if cause := llm.client.get_failure():
        raise LowbitError(cause)
