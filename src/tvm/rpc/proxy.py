"""A proxy in another process, for servers that are made with `is_proxy=True`."""

from __future__ import annotations

from tilewright.rpc.channel import Address
from tilewright.rpc.process import Background
from tilewright.rpc.security import find_secret
from tvm.error import refuse_options


class Proxy(Background):
    """It serves no web page and no WebSocket, which are for WebAssembly."""

    def __init__(
        self,
        host: str,
        port: int = 9091,
        port_end: int = 9199,
        web_port: int = 0,
        timeout_client: float = 600,
        timeout_server: float = 600,
        tracker_addr: Address | None = None,
        index_page: str | None = None,
        resource_files: object = None,
        *,
        secret: str | None = None,
    ) -> None:
        refuse_options("a proxy", web_port=web_port, index_page=index_page, resource_files=resource_files)
        super().__init__(
            "proxy",
            host,
            port,
            port_end,
            secret=find_secret(secret),
            tracker=tracker_addr,
            client_seconds=timeout_client,
            server_seconds=timeout_server,
        )
