"""The same as `tilewright rpc proxy`."""

from tilewright.cli import main

if __name__ == "__main__":
    main("rpc", "proxy")
