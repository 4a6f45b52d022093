import os
import time

import pytest


@pytest.fixture(scope="package", autouse=True)
def no_secret():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("TILEWRIGHT_RPC_SECRET", raising=False)
        yield


@pytest.fixture(scope="session")
def eventually():
    def wait(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    return wait


@pytest.fixture(scope="module")
def functions():
    """Functions for servers, which then start as forks of this process."""
    import ctypes
    import faulthandler
    import resource

    import tvm
    from tilewright.runtime.callbacks import FUNCTIONS

    def crash():
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(8)

    def hang(mark):
        open(mark, "w").close()
        ctypes.CDLL(None).pause()

    table = {"echo": lambda x: x, "adder": lambda x: lambda y: x + y, "fail": lambda: 1 / 0, "pid": os.getpid}
    table |= {"crash": crash, "hang": hang}
    for name, function in table.items():
        tvm.register_func(f"test.{name}", function)
    yield
    for name in table:
        del FUNCTIONS[f"test.{name}"]


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """Where the sessions of servers that start from now on keep their files."""
    (folder := tmp_path / "sessions").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    return folder


@pytest.fixture
def start(functions, folders):
    from tvm import rpc

    servers = []

    def start(**options):
        servers.append(rpc.Server(port=0, silent=True, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.terminate()
