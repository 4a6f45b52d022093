"""Calling a vendor's library from an extern tensor, or Tilewright's own kernel where that library is absent."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tvm
from tilewright.runtime.vendors.library import Library
from tvm import te, topi
from tvm.error import TVMError
from tvm.runtime.ndarray import NDArray
from tvm.runtime.registry import register_func


def operator(
    library: Library, routine: str | None, name: str, definition: Callable[..., Any], module: str = ""
) -> Callable[..., te.Tensor]:
    """Registers a routine under a classic name, and gives the function from tensors and options to its extern tensor.

    `definition(*tensors, *options)` is its meaning. An option is an integer, or a string that the routine is not given.
    Without a routine, our own kernel always runs. `module` is that of `tvm.contrib`, if it is not the library's.
    """
    full_name = f"tvm.contrib.{module or library.key}.{name}"

    @register_func(full_name)
    def run(*arguments: Any) -> None:
        arrays = [argument for argument in arguments if isinstance(argument, NDArray)]
        options, device = arguments[len(arrays) :], arrays[0].native.device
        if any(array.native.device is not device for array in arrays) or device.kind != library.kind:
            raise TVMError(f"{full_name} takes arrays on one {library.kind} device; build for that target")
        *inputs, result = types = tuple((array.shape, array.dtype) for array in arrays)
        _check_result(full_name, definition, tuple(inputs), options, result)
        if routine is None:
            library.warn(f"is not used for {full_name}", device)
        elif any(dtype != result[1] or dtype not in library.dtypes for _, dtype in types):
            library.warn(f"is not used for {inputs[0][1]}", device)
        elif library.serves(device):
            numbers = [option for option in options if not isinstance(option, str)]
            return library.run(routine, [array.native for array in arrays], numbers)
        _own_kernel(definition, tuple(inputs), options, device.kind)(*arrays)

    def tensor(inputs: Sequence[te.Tensor], *options: Any) -> te.Tensor:
        options = tuple(option if isinstance(option, str) else int(option) for option in options)
        meaning = definition(*inputs, *options)

        def call(ins: Any, outs: Any) -> Any:
            return te.call_packed(full_name, *ins, outs[0], *options)

        return te.extern([meaning.shape], list(inputs), call, name, meaning.dtype)

    return tensor


def products(library: Library, module: str = "") -> list[Callable[..., Any]]:
    """The functions matmul and batch_matmul."""

    def product(name: str, rank: int) -> Callable[..., Any]:
        def definition(a: Any, b: Any, transa: int = 0, transb: int = 0, dtype: str = "") -> Any:
            if (a.ndim, b.ndim) != (rank, rank):
                raise TVMError(f"{name} takes tensors with {rank} axes, not of the shapes {a.shape} and {b.shape}")
            return topi.nn.matmul(a, b, None, dtype or None, bool(transa), bool(transb))

        tensor = operator(library, "matmul", name, definition, module)

        def function(lhs: Any, rhs: Any, transa: Any = False, transb: Any = False, dtype: Any = None) -> Any:
            return tensor([lhs, rhs], transa, transb, dtype or "")

        return function

    return [product("matmul", 2), product("batch_matmul", 3)]


def labelled(result: te.Tensor, name: str | None = None, tag: str = "", attrs: Any = None) -> te.Tensor:
    """The functions for CPUs pass their other keywords on to `te.extern`."""
    op = result.native.op
    op.name, op.tag, op.attrs = name or op.name, tag or op.tag, attrs or op.attrs
    return result


def cpu_products(library: Library, module: str = "") -> list[Callable[..., Any]]:
    single, batched = products(library, module)

    def matmul(lhs: Any, rhs: Any, transa: bool = False, transb: bool = False, **kwargs: Any) -> te.Tensor:
        return labelled(single(lhs, rhs, transa, transb, kwargs.pop("dtype", None)), **kwargs)

    def batch_matmul(
        lhs: Any, rhs: Any, transa: bool = False, transb: bool = False, iterative: bool = False, **kwargs: Any
    ) -> te.Tensor:
        """The library is called for each matrix in turn, `iterative` or not."""
        return labelled(batched(lhs, rhs, transa, transb, kwargs.pop("dtype", None)), **kwargs)

    return [matmul, batch_matmul]


def softmaxes(library: Library) -> list[Callable[..., Any]]:
    """The functions softmax and log_softmax."""

    def function(name: str) -> Callable[..., Any]:
        tensor = operator(library, name, f"{name}.forward", getattr(topi.nn, name))
        return lambda x, axis=-1: tensor([x], axis)

    return [function("softmax"), function("log_softmax")]


def _defined(definition: Callable[..., Any], inputs: Any, options: Any) -> list[te.Tensor]:
    tensors = [te.placeholder(shape, dtype) for shape, dtype in inputs]
    return [*tensors, definition(*tensors, *options)]


@functools.lru_cache(maxsize=256)
def _check_result(name: str, definition: Callable[..., Any], inputs: Any, options: Any, result: Any) -> None:
    """A library trusts the sizes that it is told, so these must fit the arrays."""
    wanted = _defined(definition, inputs, options)[-1]
    if (wanted.native.shape, wanted.dtype) != result:
        raise TVMError(f"{name} gives a {wanted.dtype}{wanted.shape}, not a {result[1]}{list(result[0])}")


@functools.lru_cache(maxsize=256)
def _own_kernel(definition: Callable[..., Any], inputs: Any, options: Any, kind: str) -> Callable[..., None]:
    tensors = _defined(definition, inputs, options)
    with tvm.target.Target(kind):
        return tvm.build(topi.schedules.generic(tensors[-1]), tensors)
