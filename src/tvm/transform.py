"""Passes over modules, and the context that they run in."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tvm._modules import missing_attribute
from tvm.error import TVMError

_entered: contextvars.ContextVar[tuple[PassContext, ...]] = contextvars.ContextVar("contexts", default=())


class PassContext:
    """It chooses the passes of a `Sequential`. Kernels are always optimised in full, whatever it says."""

    def __init__(
        self,
        opt_level: int = 2,
        required_pass: Iterable[str] | None = None,
        disabled_pass: Iterable[str] | None = None,
        instruments: Iterable[Any] | None = None,
        config: Mapping[str, Any] | None = None,
        *,
        fallback_device: Any = None,
    ) -> None:
        self.opt_level, self.fallback_device = opt_level, fallback_device
        self.required_pass, self.disabled_pass = list(required_pass or ()), list(disabled_pass or ())
        self.instruments, self.config = list(instruments or ()), dict(config or {})
        if self.config.get("tir.add_lower_pass"):
            raise TVMError("passes of your own over TVM's loop IR (tir.add_lower_pass) are left out of Tilewright")

    @staticmethod
    def current() -> PassContext:
        return _entered.get()[-1] if _entered.get() else PassContext()

    def __enter__(self) -> PassContext:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        _entered.set(_entered.get()[:-1])


@dataclass(frozen=True)
class PassInfo:
    opt_level: int
    name: str
    required: tuple[str, ...] = ()


class Pass:
    """`function(module, context)` gives the new module."""

    def __init__(self, function: Callable[[Any, PassContext], Any], info: PassInfo) -> None:
        self._function, self.info = function, info

    def __call__(self, mod: Any) -> Any:
        return self._function(mod, PassContext.current())


ModulePass = Pass


class Sequential(Pass):
    def __init__(
        self, passes: Iterable[Any] | None = None, opt_level: int = 0, name: str = "sequential", required: Any = None
    ) -> None:
        super().__init__(self._run, PassInfo(opt_level, name, tuple(required or ())))
        self.passes = list(passes or ())

    def _run(self, mod: Any, context: PassContext) -> Any:
        for step in self.passes:
            wanted = step.info.opt_level <= context.opt_level or step.info.name in context.required_pass
            if wanted and step.info.name not in context.disabled_pass:
                mod = step(mod)
        return mod


def module_pass(pass_func: Any = None, opt_level: int = 0, name: str | None = None, required: Any = None) -> Any:
    """Makes a pass of a function, or a maker of passes of a class with a method `transform_module`."""

    def decorate(definition: Any) -> Any:
        info = PassInfo(opt_level, name or definition.__name__, tuple(required or ()))
        if isinstance(definition, type):
            return lambda *args, **kwargs: Pass(definition(*args, **kwargs).transform_module, info)
        return Pass(definition, info)

    return decorate if pass_func is None else decorate(pass_func)


def PrintIR(header: str = "", show_meta_data: bool = False) -> Pass:
    def show(mod: Any, context: PassContext) -> Any:
        print(header, mod.astext(show_meta_data), sep="\n")
        return mod

    return Pass(show, PassInfo(0, "PrintIR"))


__getattr__ = missing_attribute(__name__)
