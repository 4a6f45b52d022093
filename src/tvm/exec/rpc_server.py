"""The same as `tilewright rpc server`."""

from tilewright.cli import main

if __name__ == "__main__":
    main("rpc", "server")
