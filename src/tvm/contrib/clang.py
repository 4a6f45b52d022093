"""C++ as LLVM's text, for the pragma `import_llvm`."""

from __future__ import annotations

import os
import shutil
import subprocess
from collections.abc import Sequence

from tilewright.files import atomic_write
from tvm.error import TVMError
from tvm.target import llvm_version_major


def find_clang(required: bool = True) -> list[str]:
    """Newest first, but for those whose text our LLVM is too old to read."""
    names = [f"clang-{version}" for version in range(llvm_version_major(), 6, -1)]
    found = list(filter(None, map(shutil.which, [*names, "clang"])))
    if required and not found:
        raise TVMError("create_llvm needs clang, which is not on the PATH")
    return found


def create_llvm(
    inputs: str | Sequence[str], output: str | None = None, options: Sequence[str] | None = None, cc: str | None = None
) -> str:
    """`inputs` are sources, or their files. They are compiled as one."""
    sources = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    text = "\n".join(f'#include "{os.path.abspath(each)}"' if os.path.isfile(each) else each for each in sources)
    command = [cc or find_clang()[0], "-S", "-emit-llvm", "-O2", *(options or ()), "-o", "-", "-x", "c++", "-"]
    try:
        result = subprocess.run(command, input=text, capture_output=True, text=True)
    except OSError as error:
        raise TVMError(f"can't run {command[0]!r}: {error.strerror}") from None
    if result.returncode:
        raise TVMError(f"{command[0]} could not compile the source:\n{result.stderr}")
    if output:
        with atomic_write(output) as file:
            file.write(result.stdout.encode())
    return result.stdout
