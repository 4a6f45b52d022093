"""The `tilewright` command on a small language model."""

import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import tilewright as tw
from checkpoints import LLAMA, write_folder, write_llama_gguf
from tilewright.cli import main
from tilewright.cli.sources import is_language_source
from tilewright.compiler import roofline
from tilewright.llm.decoder import Decoder

QUICK = ["--runs", "1", "--prompt-tokens", "8", "--json"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def lm(folder):
    return tw.compile_llm(folder, threads=2)


@pytest.fixture(scope="module")
def saved(lm, folder):
    lm.save(folder.parent / "llama.tw")
    return folder.parent / "llama.tw"


@pytest.fixture
def command(monkeypatch, capsys):
    """Gives the exit status, the output and the errors. The machine reads 10 GB/s."""
    monkeypatch.setattr(roofline, "peak_bandwidth", lambda *_: 1e10)
    monkeypatch.setattr(roofline, "peak_flops", lambda *_: 1e11)

    def run(*arguments, given=b""):
        monkeypatch.setattr(sys, "argv", ["tilewright", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(given), "utf-8"))
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code or 0, *capsys.readouterr()

    return run


def facts_of(result):
    status, out, err = result
    assert status == 0, err
    return json.loads(out)


def said(role, content):
    return {"role": role, "content": content}


def test_each_line_gets_a_reply_that_knows_the_turns_before(command, lm, saved):
    options = {"max_tokens": 6, "temperature": 0.9, "top_k": 30, "top_p": 0.9, "seed": 4}
    messages = [said("system", "Be brief"), said("user", "Hello")]
    first = lm.chat(messages, **options)
    second = lm.chat([*messages, said("assistant", first), said("user", "né")], **options)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    result = command("chat", saved, "--system", "Be brief", *flags, given="Hello\r\n\n  \nné".encode())
    assert result == (0, f"{first}\n{second}\n", "") and first != second
    assert command("chat", saved) == (0, "", "")


def test_ctrl_c_stops_only_the_reply(command, lm, saved, monkeypatch):
    first = lm.chat([said("user", "a")], 8)
    calls, next_tokens = iter(range(99)), Decoder.next_tokens

    def interrupted(*arguments):
        if next(calls) == 4:
            raise KeyboardInterrupt
        return next_tokens(*arguments)

    monkeypatch.setattr(Decoder, "next_tokens", interrupted)
    status, out, _ = command("chat", saved, "--max-tokens", 8, given=b"a\nb\n")
    begun = out.partition("\n")[0]
    second = lm.chat([said("user", "a"), said("assistant", begun), said("user", "b")], 8)
    assert (status, out) == (0, f"{begun}\n{second}\n") and first.startswith(begun) and first != begun


@pytest.mark.slow
def test_on_a_terminal_an_error_does_not_end_the_conversation(lm, saved):
    keyboard, terminal = pytest.importorskip("pty").openpty()
    os.write(keyboard, b"x" * 400 + b"\nHello\n\x04")
    arguments = [sys.executable, "-X", "utf8", "-m", "tilewright.cli", "chat", saved, "--max-tokens", "5"]
    done = subprocess.run(arguments, stdin=terminal, capture_output=True, check=True, timeout=120)
    os.close(keyboard), os.close(terminal)
    assert done.stdout.decode() == lm.chat([said("user", "Hello")], 5) + "\n"
    assert b"beyond the context of 300" in done.stderr


def test_bench_gives_speeds_and_the_share_of_the_bandwidth(command, folder):
    facts = facts_of(command("bench", folder, *QUICK, "--new-tokens", 4, "--batch", 3, "--threads", 2))
    assert (facts["architecture"], facts["batch"], facts["cache_bytes_per_token"]) == ("llama", 3, 2 * 2 * 16 * 4)
    steps = facts["decode_tokens_per_second"] / 3
    assert facts["bandwidth_share"] == pytest.approx(steps * facts["bytes_per_step"] / 1e10)
    # Every matrix once, though the embedding is also the output's, and not the whole table of rotary angles.
    matrices = 4 * (260 * 32 + 2 * (2 * 32 * 32 + 2 * 16 * 32 + 3 * 64 * 32))
    assert matrices <= facts["bytes_per_step"] - 3 * 10 * 256 <= 1.1 * matrices
    assert facts["prefill_tokens_per_second"] > 0


def test_the_default_workload_fits_the_context(command, saved):
    status, out, _ = command("bench", saved, "--runs", 1)
    assert status == 0 and "1 x (236 + 64) tokens" in out and "of the measured 10.0 GB/s" in out


def test_profile_takes_a_step_or_the_prompt(command, saved):
    step, prompt = (facts_of(command("profile", saved, *QUICK, "--batch", 2, *more)) for more in ([], ["--prefill"]))
    assert step["decode_tokens_per_second"] == pytest.approx(2e3 / step["median_ms"]) and step["bandwidth_share"] > 0
    assert prompt["prefill_tokens_per_second"] == pytest.approx(16e3 / prompt["median_ms"])
    few, many = (sum(kernel["flops"] for kernel in facts["kernels"]) for facts in (step, prompt))
    assert 4 * few < many < 8 * few


def test_compile_and_inspect(command, lm, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert facts_of(command("compile", folder, "--threads", 2, "--json"))["file"] == f"{folder.name}.tw"
    assert tw.load(f"{folder.name}.tw").generate("a", 5) == lm.generate("a", 5)
    facts = facts_of(command("inspect", f"{folder.name}.tw", "--compile", "--json"))
    assert facts["limit_tokens_per_second"] == pytest.approx(1e10 / facts["bytes_per_step"])
    assert facts["has_chat_template"] and facts["context"] == 300 and facts["plans"][0]["steps"]


@pytest.mark.slow
def test_a_gguf_file_without_a_tokenizer(command, tmp_path):
    path = write_llama_gguf(tmp_path / "model.gguf", "Q8_0", LLAMA)
    facts = facts_of(command("bench", path, *QUICK, "--context", 20))
    assert (facts["context"], facts["new_tokens"], facts["has_tokenizer"]) == (20, 12, False)
    status, _, err = command("chat", path, "--context", 20)
    assert status == 1 and "no tokenizer" in err


@pytest.mark.parametrize(
    ("arguments", "given", "message"),
    [
        (["chat"], b"x" * 400, "beyond the context of 300"),
        (["chat"], b"a\xff", "not valid Unicode"),
        (["chat", "--top-p", 2], b"", "top_p must be"),
        (["chat", "--weights", "int4"], b"", "already compiled, so --weights"),
        (["bench", "--prompt-tokens", 299], b"", "beyond the context of 300"),
        (["bench", "--shape", "ids=1x1"], b"", "is a language model, so --shape"),
        (["run"], b"", "tilewright chat"),
    ],
)
def test_mistakes_are_named(command, saved, arguments, given, message):
    status, out, err = command(arguments[0], saved, *arguments[1:], given=given)
    assert (status, out) == (1, "") and message in err


def test_only_what_looks_like_a_name_is_looked_for_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("models").mkdir()
    Path("blob").write_bytes(b"GGUF")
    for name in ("Qwen/Qwen2.5-0.5B", "mistralai/Mistral-7B-v0.1", "a/Phi-3.5-mini", "a/b/c.gguf", "blob"):
        assert is_language_source(Path(name))
    for name in ("model.onnx", "modles/resnet.onnx", "modles/resnet.pt2", "models/resnet", "models", "/a/b", "a/b/c"):
        assert not is_language_source(Path(name))
