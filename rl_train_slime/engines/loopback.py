"""Keep a run on one machine off the network. Most of its ports have no authentication."""

import contextlib
import socket
import sys
from pathlib import Path
from typing import Any

LOOPBACK = "127.0.0.1"
SITE = Path(__file__).with_name("site")
"""First on PYTHONPATH, it applies `bind_stores_to_loopback`."""
TORCH_VARIABLES = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def bind_stores_to_loopback(distributed: Any) -> None:
    """torch's rendezvous store listens on every address, whichever one it is given, and no setting changes that."""
    if not distributed.is_available():
        return

    class LoopbackStore(distributed.TCPStore):  # type: ignore[misc]
        def __init__(
            self, host_name: str, port: int, world_size: Any = None, is_master: bool = False, *args: Any, **options: Any
        ) -> None:
            if is_master and host_name == LOOPBACK and options.get("master_listen_fd") is None:
                with contextlib.suppress(OSError):  # torch shares a port that it already has, or reports the clash.
                    listener = socket.create_server((LOOPBACK, port), backlog=socket.SOMAXCONN)
                    port, options["master_listen_fd"] = listener.getsockname()[1], listener.detach()
            super().__init__(host_name, port, world_size, is_master, *args, **options)

    for module in (distributed, sys.modules[f"{distributed.__name__}.rendezvous"]):
        module.TCPStore = LoopbackStore  # type: ignore[union-attr]
