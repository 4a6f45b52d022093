"""The `tilewright rpc` commands. A secret comes from the environment, since anyone may read a command line."""

from typing import Annotated

import typer

rpc_app = typer.Typer(
    help="Share this machine's devices, or keep a queue for several machines. "
    "Set TILEWRIGHT_RPC_SECRET at each end to authenticate and encrypt.",
    no_args_is_help=True,
)

_LOOPBACK = "127.0.0.1"
Host = Annotated[str, typer.Option(metavar="ADDRESS", help="Where to listen. Any but loopback needs a secret.")]
Port = Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="The first port to try; 0 for any.")]
PortEnd = Annotated[int, typer.Option(min=0, max=65536, metavar="N", help="The end of the ports to try.")]
Insecure = Annotated[bool, typer.Option("--insecure", help="Listen beyond loopback with no secret.")]
Silent = Annotated[bool, typer.Option("--silent", help="Log nothing but errors.")]


@rpc_app.command()
def server(
    host: Host = _LOOPBACK,
    port: Port = 9090,
    port_end: PortEnd = 9199,
    tracker: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="A tracker to register with.")] = None,
    key: Annotated[str, typer.Option(metavar="NAME", help="The name by which clients ask for it.")] = "",
    custom_addr: Annotated[str | None, typer.Option(metavar="HOST", help="The address to give the tracker.")] = None,
    time_limit: Annotated[float, typer.Option(min=0, metavar="SECONDS", help="The longest session; 0 for any.")] = 0,
    insecure: Insecure = False,
    silent: Silent = False,
    no_fork: Annotated[bool, typer.Option("--no-fork", hidden=True)] = False,
) -> None:
    """Run clients' code on this machine's devices."""
    from tilewright.rpc import channel, process, service

    process.serve(
        "server",
        (host, port, port_end),
        insecure,
        silent,
        service=service.CLASSIC_SERVICE,
        key=key,
        tracker=tracker and channel.parse_address(tracker),
        advertised=custom_addr,
        time_limit=time_limit,
    )


@rpc_app.command()
def tracker(
    host: Host = _LOOPBACK,
    port: Port = 9190,
    port_end: PortEnd = 9199,
    insecure: Insecure = False,
    silent: Silent = False,
) -> None:
    """Hand free servers to waiting clients."""
    from tilewright.rpc import process

    process.serve("tracker", (host, port, port_end), insecure, silent)


@rpc_app.command()
def proxy(
    host: Host = _LOOPBACK,
    port: Port = 9090,
    port_end: PortEnd = 9199,
    tracker: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="A tracker to list servers with.")] = None,
    insecure: Insecure = False,
    silent: Silent = False,
) -> None:
    """Join clients to servers that can only dial out."""
    from tilewright.rpc import channel, process

    process.serve("proxy", (host, port, port_end), insecure, silent, tracker=tracker and channel.parse_address(tracker))


@rpc_app.command()
def status(
    host: Annotated[str, typer.Option(envvar="TVM_TRACKER_HOST", metavar="ADDRESS", help="The tracker's.")] = _LOOPBACK,
    port: Annotated[int, typer.Option(envvar="TVM_TRACKER_PORT", metavar="N", help="The tracker's.")] = 9190,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object, for scripts.")] = False,
) -> None:
    """List a tracker's servers and queues."""
    from tilewright.cli.terminal import printable, report
    from tilewright.rpc.security import find_secret
    from tilewright.rpc.tracker import format_summary, summary

    found = summary((host, port), find_secret(None))
    if as_json:
        report([], found, as_json)
    else:
        print("\n".join(map(printable, format_summary(found))))
