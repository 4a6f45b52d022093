"""A tracker in another process."""

from __future__ import annotations

from tilewright.rpc.channel import LOOPBACK
from tilewright.rpc.process import Background
from tilewright.rpc.security import find_secret
from tilewright.rpc.tracker import TRACKER_MAGIC
from tvm.error import refuse_options

RPC_TRACKER_MAGIC = TRACKER_MAGIC


class Tracker(Background):
    """It listens on loopback unless told otherwise, and ends when it is terminated or dropped."""

    def __init__(
        self,
        host: str = LOOPBACK,
        port: int = 9190,
        port_end: int = 9199,
        silent: bool = False,
        reuse_addr: bool = True,
        timeout: float | None = None,
        *,
        secret: str | None = None,
    ) -> None:
        refuse_options("a tracker", timeout=timeout)
        super().__init__("tracker", host, port, port_end, silent=silent, secret=find_secret(secret))
