"""Makes shared libraries for Linux and Android with nothing but a linker.

The target's own libraries need not be here: empty ones of the same names put the right dependencies into the result,
and its symbols are bound when it is loaded.
"""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from tilewright.deploy.unit import Unit
from tilewright.errors import Error
from tilewright.files import atomic_write, scratch_folder
from tilewright.runtime.cpu import host

_GLIBC = ("libc.so.6", "libm.so.6", "libpthread.so.0")
_BIONIC = ("libc.so", "libm.so")
_ELF_MACHINES = {40: "arm", 62: "x86_64", 183: "aarch64", 243: "riscv64"}
_OPTIONS = ("-shared", "--hash-style=both", "-z", "noexecstack", "-z", "relro", "-z", "now")
_LARGEST_PAGE = 64 << 10


def find_linker(triple: str) -> str:
    if "linux" not in triple:
        raise Error(f"shared libraries can be made for Linux and Android, but the target is {triple}")
    architecture = host.architecture(triple)
    is_native = architecture == host.architecture(host.triple()) and "linux" in host.triple()
    own = "ld" if is_native else f"{architecture}-linux-gnu-ld"
    if named := os.environ.get("TILEWRIGHT_LINKER"):
        return named
    for name in (own, "ld.lld", *(f"ld.lld-{release}" for release in range(30, 10, -1))):
        if shutil.which(name):
            return name
    package = "binutils" if is_native else f"binutils-{architecture.replace('_', '-')}-linux-gnu"
    raise Error(
        f"a shared library for {triple} needs a linker, and neither {own} nor ld.lld was found; "
        f"install the package lld or {package}, or name one in TILEWRIGHT_LINKER"
    )


def is_linker(program: str) -> bool:
    """By its name; anything else is taken for a compiler."""
    return re.fullmatch(r"(.*-)?ld(\.(lld|bfd|gold))?(-\d+)?", os.path.basename(program)) is not None


def architecture_of(path: str) -> str | None:
    """Of an ELF object file."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        header = file.read(20)
        return _ELF_MACHINES.get(int.from_bytes(header[18:], "little")) if header.startswith(b"\x7fELF") else None
    return None


def write_objects(folder: str, objects: Iterable[bytes | bytearray]) -> list[str]:
    paths = []
    for number, content in enumerate(objects):
        paths.append(os.path.join(folder, f"lib{number}.o"))
        with atomic_write(paths[-1], durable=False) as file:
            file.write(content)
    return paths


def link_shared(
    output: str,
    objects: Sequence[str],
    triple: str,
    options: Sequence[str] = (),
    *,
    exports: Sequence[str] | None = None,
    linker: str | None = None,
) -> None:
    """`exports` are the only symbols that the library shows; by default it shows all."""
    linker = linker or find_linker(triple)
    with scratch_folder() as folder:
        nothing = write_objects(folder, [Unit(triple).emit()])
        needed = [os.path.join(folder, name) for name in (_BIONIC if "android" in triple else _GLIBC)]
        for path in needed:
            _run(linker, path, [*nothing, "-shared", f"-soname={Path(path).name}"], output)
        arguments = [*_OPTIONS, f"-soname={Path(output).name}", *options]
        if host.architecture(triple) == "aarch64":
            arguments += ["-z", f"max-page-size={_LARGEST_PAGE}"]
        if exports is not None:
            script = Path(folder, "exports")
            script.write_text(f"{{ global: {'; '.join(exports)}; local: *; }};\n")
            arguments.append(f"--version-script={script}")
        link(linker, output, objects, [*arguments, "--no-as-needed", *needed])


def link(program: str, output: str, objects: Iterable[str], options: Iterable[str]) -> None:
    """Runs a linker or a compiler. `output` changes only if it succeeds."""
    with _replacing(output) as linked:
        _run(program, linked, [*map(os.path.abspath, objects), *options], output)


@contextlib.contextmanager
def _replacing(output: str) -> Iterator[str]:
    with atomic_write(output) as file, scratch_folder() as folder:
        linked = os.path.join(folder, Path(output).name)
        yield linked
        with open(linked, "rb") as source:
            shutil.copyfileobj(source, file)


def _run(program: str, linked: str, arguments: Sequence[str], output: str) -> None:
    try:
        command = [program] if shutil.which(program) else shlex.split(program)
        result = subprocess.run([*command, "-o", linked, *arguments], capture_output=True, text=True, errors="replace")
    except (OSError, ValueError) as error:
        raise Error(f"can't run {program!r} to link '{output}': {getattr(error, 'strerror', error)}") from None
    if result.returncode or not os.path.exists(linked):
        raise Error(f"{program} could not link '{output}':\n{result.stdout}{result.stderr}")
