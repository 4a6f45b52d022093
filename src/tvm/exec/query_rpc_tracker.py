"""The same as `tilewright rpc status`."""

from tilewright.cli import main

if __name__ == "__main__":
    main("rpc", "status")
