"""Runs the examples and the manual's code, and checks its commands and its links.

A page's Python blocks are one program, run in a folder that has a small stand-in for each ONNX file that it names.
A `text` block right after one is what that prints. A block after the line `<!-- not run -->` is only parsed.
A block whose first line is `# src/...` changes that file, in a copy of the source with which the page then runs.
"""

import contextlib
import importlib
import io
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import types
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import pytest
import typer

import tilewright as tw
from nets import Net
from tilewright.cli.app import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^(<!-- not run -->\n+)?```(\w*)\n(.*?)^```$(?=(?:\n\n```text\n(.*?)^```$)?)", re.M | re.S)
COMMAND = typer.main.get_command(app)
IMAGE = np.random.default_rng(0).random((1, 3, 224, 224), "float32")
SHORTENED = {'budget="5m"': "budget=1, trials=1", ".tune(16,": ".tune(2,"}
NETWORK = re.compile(r"rpc|remote|cluster|download|https?:", re.I)
"""Code that could reach another machine is never run, even if its page forgets to say so."""
DEAR = re.compile(r"^(demo|tune)\b|--log|-mtriple")
"""Commands that need much time or another linker. Other tests run them."""


@dataclass
class Block:
    language: str
    code: str
    runs: bool
    prints: str | None

    @property
    def file(self):
        found = re.match(r"# (src/\S+)\n", self.code)
        return found and found[1]


def blocks(page, *languages):
    return [
        Block(language, code, not (marked or NETWORK.search(code)), prints or None)
        for marked, language, code, prints in FENCE.findall(page.read_text())
        if language in languages
    ]


def prose(page):
    return FENCE.sub("", page.read_text())


def command_lines(page):
    """The arguments of each `tilewright` command in a shell block, and whether it is to be run."""
    lines = ((line, block.runs) for block in blocks(page, "sh") for line in block.code.replace("\\\n", "").splitlines())
    found = [(shlex.split(line, comments=True)[1:], runs) for line, runs in lines if line.startswith("tilewright ")]
    return [(words, runs and not DEAR.search(" ".join(words))) for words, runs in found]


def each_page(wanted=lambda page: True):
    return pytest.mark.parametrize("page", list(filter(wanted, PAGES)), ids=lambda page: page.name)


def subcommand(words):
    command = COMMAND
    while hasattr(command, "commands") and words and not words[0].startswith("-"):
        assert words[0] in command.commands, f"there is no command {words[0]}"
        command, words = command.commands[words[0]], words[1:]
    return command, words


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "benchmarks/README.md"], ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        linked = page.parent / path if path else page
        assert linked.exists(), f"there is no {path}"
        assert not anchor or anchor in anchors(linked), f"{linked.name} has no heading #{anchor}"


@each_page()
def test_what_is_named_exists(page):
    text = page.read_text()
    scripts = [f"benchmarks/{name}.py" for name in re.findall(r"python -m benchmarks\.(\w+)", text)]
    for path in scripts + re.findall(r"(?<![\w/])((?:tools|tests|examples)/[\w/.-]*\w)", text):
        assert (ROOT / path).exists(), f"there is no {path}"
    for usage in re.findall(r"`tilewright ([^`|]+)`", prose(page)):
        command, _ = subcommand(usage.split())
        options = {"--help", *(option for parameter in command.params for option in parameter.opts)}
        assert set(re.findall(r"(?<![\w=])--[a-z-]+", usage)) <= options, usage
    for words, _ in command_lines(page):
        command, arguments = subcommand(words)
        command.make_context("tilewright", arguments)
    for block in blocks(page, "python"):
        compile(block.code, page.name, "exec")


def test_the_api_page_names_all_that_is_public():
    for section in prose(ROOT / "docs/api.md").split("\n## `")[1:]:
        module, rows = section.split("`")[0], re.findall(r"^\| (.*?) \|", section.split("\n## ")[0], re.M)
        names = set(re.findall(r"`(\w+)`", " ".join(rows))) - {"__version__"}
        assert names == set(importlib.import_module(module).__all__)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def prepare(page, code, require_gpu, require_programs):
    """Writes the files that the code reads, and makes sure of the devices and the linker that it needs."""
    net = Net()
    features = net.Relu(net.Conv(net.input(*IMAGE.shape, name="input"), net.random(8, 3, 3, 3), strides=[32, 32]))
    model = net.model(net.MatMul(net.Flatten(features), net.random(8 * 7 * 7, 10)))
    for name in re.findall(r"[\w-]+\.onnx\b", page.read_text()):
        onnx.save(model, name)
    np.save("image.npy", IMAGE)
    np.savez("typical.npz", input=np.random.default_rng(1).random((4, *IMAGE.shape), "float32"))
    for kind in set(re.findall(r"""(?:["']|--target )(cuda|rocm|opencl|vulkan)\b""", code)):
        require_gpu(kind)
    if re.search(r"\.so\b", code):
        require_programs("ld")


def stand_in_for_timm():
    nn = pytest.importorskip("torch").nn
    layers = nn.Conv2d(3, 8, 3, stride=32), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 7 * 7, 10)

    class Classifier(nn.Sequential):
        def forward(self, x):
            return super().forward(x)

    return types.SimpleNamespace(create_model=lambda name: Classifier(*layers))


def run_blocks(page, replacements):
    names = {"__name__": "__main__", "np": np, "tw": tw, "image": IMAGE}
    for block in (block for block in blocks(page, "python") if block.runs):
        code = block.code
        for old, new in replacements.items():
            code = code.replace(old, new)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(code, page.name, "exec"), names)
        assert block.prints in (None, printed.getvalue())


def changes_the_source(page):
    return any(block.file for block in blocks(page, "python", "diff"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")  # of libraries that are absent, and of tuning that found nothing
@each_page(lambda page: any(block.runs for block in blocks(page, "python")) and not changes_the_source(page))
def test_python_blocks(page, folder, monkeypatch, require_gpu, require_programs):
    code = "".join(block.code for block in blocks(page, "python") if block.runs)
    prepare(page, code, require_gpu, require_programs)
    if "import timm" in code:
        monkeypatch.setitem(sys.modules, "timm", stand_in_for_timm())
    run_blocks(page, SHORTENED)


def test_the_kernel_tutorial_on_each_gpu(gpu):
    run_blocks(ROOT / "docs/kernels.md", {'target = "cuda"': f"target = {gpu!r}"})


@pytest.mark.slow
@each_page(lambda page: any(runs for _, runs in command_lines(page)))
def test_commands(page, folder, require_gpu, require_programs):
    commands = [words for words, runs in command_lines(page) if runs]
    prepare(page, "\n".join(map(" ".join, commands)), require_gpu, require_programs)
    for words in commands:
        brief = ["--runs", "2"] if words[0] in ("bench", "profile") else []
        assert not COMMAND.main([*words, *brief], "tilewright", standalone_mode=False)


def change(path, block):
    text, code = path.read_text() if path.exists() else "", block.code.split("\n", 1)[1]
    if block.language == "python":
        text += code
    for hunk in code.split("@@\n") if block.language == "diff" else ():
        old, new = ("".join(line[1:] for line in hunk.splitlines(True) if line[0] != sign) for sign in "+-")
        assert text.count(old) == 1, f"{block.file} must have this once: {old}"
        text = text.replace(old, new)
    path.write_text(text)


@pytest.mark.slow
@each_page(changes_the_source)
def test_guides(page, folder, require_programs):
    require_programs("cc")
    shutil.copytree(ROOT / "src/tilewright", "src/tilewright")
    program = f"import tilewright; assert tilewright.__file__.startswith({str(folder)!r})\n"
    for block in blocks(page, "python", "diff"):
        if block.file:
            change(folder / block.file, block)
        else:
            program += block.code
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"PYTHONPATH": str(folder / "src")}, check=True)


@pytest.mark.slow
@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_examples(example, folder):
    """Each checks its own results. tests/deploy runs the one in C."""
    runpy.run_path(str(example), run_name="__main__")
