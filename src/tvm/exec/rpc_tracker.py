"""The same as `tilewright rpc tracker`."""

from tilewright.cli import main

if __name__ == "__main__":
    main("rpc", "tracker")
