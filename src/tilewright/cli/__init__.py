"""The `tilewright` command."""

import contextlib
import io
import sys
import warnings
from collections.abc import Iterator

from tilewright.errors import Error


def main(*command: str) -> None:
    """`command` goes before the process's own arguments."""
    from tilewright.cli.app import app

    with reporting():
        app([*command, *sys.argv[1:]], prog_name="tilewright")


@contextlib.contextmanager
def reporting() -> Iterator[None]:
    """Around a command: warnings and errors become lines for the terminal, and an error ends the process."""
    from tilewright.cli.terminal import printable

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may have letters that the terminal lacks
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print("warning:", printable(str(message)), file=sys.stderr)
            yield
    except (Error, OSError) as error:
        print("error:", "\n".join(printable(line) for line in str(error).split("\n")), file=sys.stderr)
        sys.exit(1)
