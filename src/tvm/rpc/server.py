"""A server in another process."""

from __future__ import annotations

from tilewright.rpc.channel import LOOPBACK, Address
from tilewright.rpc.process import Background
from tilewright.rpc.security import find_secret
from tilewright.rpc.service import CLASSIC_SERVICE
from tilewright.runtime.callbacks import FUNCTIONS
from tvm.error import refuse_options


class Server(Background):
    """It listens on loopback unless told otherwise, and ends when it is terminated or dropped."""

    def __init__(
        self,
        host: str = LOOPBACK,
        port: int = 9091,
        port_end: int = 9199,
        is_proxy: bool = False,
        use_popen: bool = False,
        tracker_addr: Address | None = None,
        key: str = "",
        load_library: str | None = None,
        custom_addr: str | None = None,
        silent: bool = False,
        no_fork: bool = False,
        reuse_addr: bool = True,
        timeout: float | None = None,
        *,
        secret: str | None = None,
    ) -> None:
        refuse_options("an RPC server", is_proxy=is_proxy, load_library=load_library, timeout=timeout)
        # Only a fork has the functions that the program has registered.
        has_functions = any(not name.startswith("tvm.contrib.") for name in FUNCTIONS)
        super().__init__(
            "server",
            host,
            port,
            port_end,
            fork=has_functions and not (use_popen or no_fork),
            silent=silent,
            secret=find_secret(secret),
            service=CLASSIC_SERVICE,
            key=key,
            tracker=tracker_addr,
            advertised=custom_addr,
        )
