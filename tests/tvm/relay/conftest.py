import pytest

from tvm.relay.backend import interpreter


@pytest.fixture
def compilations(monkeypatch):
    """What each compilation gave."""
    made, compile_model = [], interpreter.compile_model

    def noting(*args):
        made.append(compile_model(*args))
        return made[-1]

    monkeypatch.setattr(interpreter, "compile_model", noting)
    return made
