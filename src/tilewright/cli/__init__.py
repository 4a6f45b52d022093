"""The `tilewright` command."""

import sys

from tilewright.errors import Error


def main(*command: str) -> None:
    """`command` goes before the process's own arguments."""
    from tilewright.cli.app import app
    from tilewright.cli.terminal import printable

    try:
        app([*command, *sys.argv[1:]], prog_name="tilewright")
    except Error as error:
        print("error:", "\n".join(printable(line) for line in str(error).split("\n")), file=sys.stderr)
        sys.exit(1)
