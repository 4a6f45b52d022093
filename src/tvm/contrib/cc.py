"""Linking with the system's C compiler, or with a bare linker."""

from __future__ import annotations

import os
import shlex
import shutil
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tilewright.files import atomic_write
from tilewright.runtime.cpu import host
from tvm.contrib import tar
from tvm.contrib._programs import run
from tvm.contrib.utils import tempdir
from tvm.error import TVMError

SHARED = ("-shared", "-fPIC", "-lm")


def _named_compiler() -> str | None:
    return os.environ.get("CXX") or os.environ.get("CC")


def _is_own(triple: str) -> bool:
    return host.architecture(triple) == host.architecture(host.triple()) and "android" not in triple


def get_cc() -> str | None:
    return _named_compiler() or next(
        filter(None, map(shutil.which, ("g++", "gcc", "clang++", "clang", "c++", "cc"))), None
    )


def _paths(objects: str | Iterable[str]) -> list[str]:
    return [objects] if isinstance(objects, str | os.PathLike) else list(objects)


def link(program: str, output: str, objects: str | Iterable[str], options: Sequence[str], system: str) -> None:
    """`program` is a compiler, or a bare linker, which is given what a library for `system` needs instead."""
    from tilewright.deploy import linker

    paths = _paths(objects)
    architecture = next(filter(None, map(linker.architecture_of, paths)), None)
    if architecture and linker.is_linker(program):
        own = [option for option in options if option not in SHARED]
        linker.link_shared(output, paths, f"{architecture}-{system}", own, linker=program)
    else:
        linker.link(program, output, paths, options)


def _compile(
    output: str, arguments: Sequence[str], cc: str | None, cwd: str | None, ccache_env: Mapping[str, str] | None
) -> None:
    if (compiler := cc or get_cc()) is None:
        raise TVMError("there is no C compiler on the PATH; name one with cc= or in CXX")
    command = [compiler] if shutil.which(compiler) else shlex.split(compiler)
    run([*([] if ccache_env is None else ["ccache"]), *command, "-o", os.fspath(output), *arguments], cwd, ccache_env)


def create_executable(
    output: str,
    objects: str | Iterable[str],
    options: Sequence[str] | None = None,
    cc: str | None = None,
    cwd: str | None = None,
    ccache_env: Mapping[str, str] | None = None,
) -> None:
    _compile(output, [*_paths(objects), *(options or ())], cc, cwd, ccache_env)


def create_staticlib(output: str, inputs: Iterable[str], ar: str | None = None) -> None:
    """`inputs` are object files, or archives of them from `export_library`."""
    with tempdir() as folder:
        objects = tar.normalize_file_list_by_unpacking_tars(folder, inputs)
        run([ar or "ar", "qcs", folder.relpath("library.a"), *map(os.fspath, objects)])
        with atomic_write(output) as file:
            file.write((folder / "library.a").read_bytes())


def get_global_symbol_section_map(path: str, *, nm: str | None = None) -> dict[str, str]:
    """Each global symbol that the file defines, with nm's letter for its section."""
    rows = [line.split() for line in run([nm or "nm", "-g", os.fspath(path)]).splitlines()]
    return {row[2]: row[1] for row in rows if len(row) == 3}


def get_target_by_dump_machine(compiler: str | None) -> Callable[[], str | None]:
    return lambda: run([compiler, "-dumpmachine"]).strip() if compiler else None


def create_shared(
    output: str,
    objects: str | Iterable[str],
    options: Sequence[str] | None = None,
    cc: str | None = None,
    cwd: str | None = None,
    ccache_env: Mapping[str, str] | None = None,
) -> None:
    from tilewright.deploy.linker import find_linker

    if cwd is not None or ccache_env is not None:
        return _compile(output, [*_paths(objects), *(options or ()), *SHARED], cc, cwd, ccache_env)
    link(cc or get_cc() or find_linker(host.triple()), output, objects, [*(options or ()), *SHARED], "linux-gnu")


def linker_for(triple: str | None) -> Callable[..., None]:
    """`create_shared`; but for another system, unless `cc` or the environment names its compiler, a bare linker."""

    def fcompile(
        output: str, objects: Sequence[str], options: Sequence[str] | None = None, cc: str | None = None
    ) -> None:
        from tilewright.deploy.linker import link_shared

        if triple is None or _is_own(triple) or cc or _named_compiler():
            return create_shared(output, objects, options, cc)
        return link_shared(output, objects, triple, options or ())

    return fcompile


vars(create_shared)["output_format"] = "dylib" if sys.platform == "darwin" else "so"
vars(create_shared)["get_target_triple"] = lambda: get_target_by_dump_machine(get_cc())()


def cross_compiler(
    compile_func: str | Callable[..., Any],
    options: Sequence[str] = (),
    output_format: str | None = None,
    get_target_triple: Any = None,
    add_files: Sequence[str] | None = None,
) -> Callable[..., Any]:
    """An `fcompile` for `export_library` that uses this compiler, or this function, with these options and files."""
    fixed = list(options or ())

    def fcompile(output: str, objects: Iterable[str], options: Sequence[str] | None = None) -> Any:
        objects = [*_paths(objects), *(add_files or ())]
        if isinstance(compile_func, str):
            return create_shared(output, objects, [*fixed, *(options or ())], compile_func)
        return compile_func(output, objects, options=[*fixed, *(options or ())])

    vars(fcompile)["output_format"] = output_format or getattr(compile_func, "output_format", "so")
    vars(fcompile)["get_target_triple"] = get_target_triple or getattr(compile_func, "get_target_triple", None)
    return fcompile
