"""Classic programs clear the compiler's cache between builds. Ours goes by content, so it is never stale."""

from __future__ import annotations

from collections.abc import Iterable

from tvm._modules import missing_member
from tvm._views import plain
from tvm.ir import Node


class TECompiler(Node):
    def clear(self) -> None:
        pass

    __getattr__ = missing_member(f"{__name__}.TECompiler")


get = TECompiler


def get_shape(shape: Iterable[object]) -> list[object]:
    return list(map(plain, shape))
