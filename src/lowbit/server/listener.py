"""The listening socket. It is bound before the model loads, so that a port in use fails immediately."""

import errno
import ipaddress
import socket
import ssl

from lowbit.core.errors import LowbitError

BACKLOG = 2048

_HINTS_BY_ERRNO = {
    errno.EADDRINUSE: "Stop the program that has the port, or choose another with --port.",
    errno.EACCES: "Choose a port above 1023 with --port.",
}


def listen(host: str, port: int) -> socket.socket:
    if not 0 <= port <= 65535:
        raise LowbitError(f"--port must be from 0 to 65535, not {port}.")
    host = host.strip("[]")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    is_dual_stack = host == "::" and socket.has_dualstack_ipv6()
    try:
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG, dualstack_ipv6=is_dual_stack)
    except (OSError, TypeError) as error:  # the latter for a name that cannot be encoded
        hint = _HINTS_BY_ERRNO.get(
            getattr(error, "errno", 0), "Give --host an address of this machine, like 127.0.0.1."
        )
        raise LowbitError(f"Cannot listen on {host} port {port}: {error}. {hint}") from error
    # Connections inherit this, and asyncio sets it only on its own sockets. Without it a response can wait 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def get_url(listener: socket.socket, scheme: str = "http") -> str:
    host, port = listener.getsockname()[:2]
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def check_certificate(certfile: str | None, keyfile: str | None) -> None:
    if not certfile:
        raise LowbitError("TLS needs a certificate. Give one with --ssl-certfile.")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certfile, keyfile, password="")
    except (OSError, ValueError) as error:
        raise LowbitError(
            f"Cannot use the certificate {certfile} with the key {keyfile or 'inside it'}: {error}. "
            "Give --ssl-certfile and --ssl-keyfile a matching pair of PEM files, the key with no password."
        ) from error
