import subprocess
import sys

from tilewright.cli.terminal import progress_bar

AWKWARD_NAME = "[/bold]:smile:\x1b[2J"


def test_names_from_a_model_stay_text(tilewright, write_model):
    write_model("model.onnx", **{AWKWARD_NAME: "Add"})
    assert r"[/bold]:smile:\x1b[2J" in tilewright("compile", "model.onnx").out
    assert tilewright("compile", "model.onnx", "--json").json()["outputs"][0]["name"] == AWKWARD_NAME


def test_names_in_an_error_stay_text(tilewright, write_model):
    write_model("model.onnx", **{AWKWARD_NAME: "Frobnicate"})
    assert r"[/bold]:smile:\x1b[2J" in tilewright("compile", "model.onnx").err


def test_no_progress_off_a_terminal(tilewright, example):
    result = tilewright("compile", "sub.onnx")
    assert (result.status, result.err) == (0, "")


def test_progress_on_a_terminal(monkeypatch, capsys):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with progress_bar("starting") as progress:
        progress("[/bold] kernels", 1, 2)
    out, err = capsys.readouterr()
    assert "[/bold] kernels" in err
    assert out == ""


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "tilewright.cli", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "demo" in result.stdout
    assert "typer" in imported
    assert not imported & {"llvmlite", "numpy", "onnx", "rich", "torch"}
