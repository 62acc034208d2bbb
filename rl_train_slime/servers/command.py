"""`rl-train serve`."""

import contextlib
import ipaddress
import os
import signal
import socket
from typing import Any

import uvicorn

from rl_train_slime.errors import UserError
from rl_train_slime.rewards.addresses import TOKEN_VARIABLE
from rl_train_slime.servers.gate import log
from rl_train_slime.servers.server import Server

# Longer than a client keeps an idle connection, so that none is closed just as it is used again.
KEEP_ALIVE_SECONDS = 75


def serve(server: Server[Any, Any], host: str, port: int) -> None:
    """Returns after SIGTERM or Ctrl-C, once every request that was accepted has its reply."""
    config = uvicorn.Config(
        server.app,
        access_log=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
    )
    with _bound(host, port) as listener:
        address, port = listener.getsockname()[:2]
        if not (ipaddress.ip_address(address).is_loopback or os.environ.get(TOKEN_VARIABLE, "").strip()):
            log.warning("Other machines will be refused, because %s is not set.", TOKEN_VARIABLE)
        server.start()
        # uvicorn raises the signal again once it has drained, which would make a clean end look like a kill.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        listener.listen(config.backlog)
        log.info("Serving on http://%s:%d", f"[{address}]" if ":" in address else address, port)
        uvicorn.Server(config).run([listener])


def _bound(host: str, port: int) -> socket.socket:
    """Bound before a model is loaded, so that a port in use is found at once. Until `listen`, callers are refused."""
    with contextlib.ExitStack() as undo:
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            # asyncio turns off Nagle's delay of 40 ms only for a socket that names its protocol.
            listener = undo.enter_context(socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((host, port))
        except OSError as error:
            raise UserError(
                f"Cannot serve on {host}:{port}: {error.strerror}. Choose another --host or --port."
            ) from None
        undo.pop_all()
    return listener
