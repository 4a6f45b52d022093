import pytest

from tvm.relay.backend import _compile


@pytest.fixture
def compilations(monkeypatch):
    """What each compilation gave."""
    made, compile_model = [], _compile.compile_model

    def noting(*args, **named):
        made.append(compile_model(*args, **named))
        return made[-1]

    monkeypatch.setattr(_compile, "compile_model", noting)
    return made
