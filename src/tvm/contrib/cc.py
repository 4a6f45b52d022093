"""Linking with the system's C compiler."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from tilewright.files import atomic_write
from tvm.error import TVMError


def get_cc() -> str | None:
    named = os.environ.get("CXX") or os.environ.get("CC")
    return named or next(filter(None, map(shutil.which, ("g++", "gcc", "clang++", "clang", "c++", "cc"))), None)


def link(compiler: str, output: str, objects: str | Iterable[str], options: Iterable[str]) -> None:
    """`output` changes only if linking succeeds."""
    command = [compiler] if shutil.which(compiler) else shlex.split(compiler)
    paths = [objects] if isinstance(objects, str | os.PathLike) else objects
    with tempfile.TemporaryDirectory() as folder:
        linked = Path(folder, Path(output).name)
        try:
            arguments = [*command, "-o", str(linked), *map(os.path.abspath, paths), *options]
            result = subprocess.run(arguments, capture_output=True, text=True, errors="replace", check=False)
        except OSError as error:
            raise TVMError(f"can't run the compiler {compiler!r}: {error.strerror}") from None
        if result.returncode or not linked.exists():
            raise TVMError(f"{compiler} could not link '{output}':\n{result.stdout}{result.stderr}")
        with atomic_write(output) as file, open(linked, "rb") as source:
            shutil.copyfileobj(source, file)


def create_shared(
    output: str, objects: str | Iterable[str], options: Sequence[str] | None = None, cc: str | None = None
) -> None:
    compiler = cc or get_cc()
    if compiler is None:
        raise TVMError(f"linking '{output}' needs a C compiler, and none was found; install one, or export a .tar")
    link(compiler, output, objects, ["-shared", "-fPIC", *(options or ())])


vars(create_shared)["output_format"] = "dylib" if sys.platform == "darwin" else "so"


def cross_compiler(
    compile_func: str | Callable[..., Any], options: Sequence[str] = (), output_format: str | None = None, **_: Any
) -> Callable[..., Any]:
    """An `fcompile` for `export_library` that uses this compiler, or this function, with these options."""
    fixed = list(options or ())

    def fcompile(output: str, objects: Iterable[str], options: Sequence[str] | None = None) -> Any:
        if isinstance(compile_func, str):
            return create_shared(output, objects, [*fixed, *(options or ())], compile_func)
        return compile_func(output, objects, options=[*fixed, *(options or ())])

    vars(fcompile)["output_format"] = output_format or getattr(compile_func, "output_format", "so")
    return fcompile
