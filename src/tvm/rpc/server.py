"""A server in another process."""

from __future__ import annotations

from collections.abc import Callable

from tilewright.rpc.channel import LOOPBACK, Address
from tilewright.rpc.process import Background
from tilewright.rpc.security import find_secret
from tilewright.rpc.service import CLASSIC_SERVICE
from tilewright.runtime.callbacks import FUNCTIONS
from tvm.error import refuse_options


class Server(Background):
    """It listens on loopback unless told otherwise, and ends when it is terminated or dropped.

    With `is_proxy`, `host` and `port` are those of a proxy, which it dials.
    """

    def __init__(
        self,
        host: str = LOOPBACK,
        port: int = 9091,
        port_end: int = 9199,
        is_proxy: bool = False,
        tracker_addr: Address | None = None,
        key: str = "",
        load_library: str | None = None,
        custom_addr: str | None = None,
        silent: bool = False,
        no_fork: bool = False,
        server_init_callback: Callable[[], object] | None = None,
        reuse_addr: bool = True,
        timeout: float | None = None,
        *,
        use_popen: bool = False,
        secret: str | None = None,
    ) -> None:
        if isinstance(tracker_addr, bool):  # Up to 0.7, use_popen stood here, and the next two after it.
            use_popen, tracker_addr, key, load_library = tracker_addr, key or None, load_library or "", None  # type: ignore[assignment]
        refuse_options("an RPC server", load_library=load_library, timeout=timeout)
        # Only a fork has the functions that the program has registered.
        has_functions = any(not name.startswith("tvm.contrib.") for name in FUNCTIONS)
        super().__init__(
            "server",
            *((LOOPBACK, 0, 0) if is_proxy else (host, port, port_end)),
            fork=bool(server_init_callback) or (has_functions and not (use_popen or no_fork)),
            prepare=server_init_callback,
            silent=silent,
            secret=find_secret(secret),
            service=CLASSIC_SERVICE,
            key=key,
            tracker=tracker_addr,
            advertised=custom_addr,
            proxy=(host, port) if is_proxy else None,
        )
        if is_proxy:
            self.host, self.port = host, port
