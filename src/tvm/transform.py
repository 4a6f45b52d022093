"""Passes over modules, and the context that they run in."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tvm._config import check_config
from tvm._modules import missing_attribute
from tvm._scopes import Scope, innermost
from tvm.error import InvalidValue, refuse_options


class PassContext(Scope):
    """It chooses the passes of a `Sequential`. A model is optimised in full at every level but 0."""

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
        if not isinstance(opt_level, numbers.Integral):
            raise InvalidValue(f"opt_level must be a whole number, not {opt_level!r}")
        self.opt_level: int = int(opt_level)
        self.fallback_device: Any = fallback_device
        self.required_pass: list[str] = list(required_pass or ())
        self.disabled_pass: list[str] = list(disabled_pass or ())
        self.instruments: list[Any] = list(instruments or ())
        self.config: dict[str, Any] = dict(config or {})
        refuse_options("PassContext", instruments=self.instruments)
        check_config(self.config)

    @staticmethod
    def current() -> PassContext:
        return innermost(PassContext) or PassContext()


@dataclass(frozen=True)
class PassInfo:
    opt_level: int
    name: str
    required: tuple[str, ...] = ()


class Pass:
    """`function(module, context)` gives the new module. A pass made of a class has the attributes of `instance`."""

    def __init__(self, function: Callable[[Any, PassContext], Any], info: PassInfo, instance: Any = None) -> None:
        self._function, self.info, self._instance = function, info, instance

    def __call__(self, mod: Any) -> Any:
        from tvm.ir import IRModule

        name = self.info.name
        if not isinstance(mod, IRModule):
            raise InvalidValue(f"{name} takes a module, not a {type(mod).__name__}; IRModule.from_expr makes one")
        if not isinstance(result := self._function(mod, PassContext.current()), IRModule):
            raise InvalidValue(f"the pass {name} must return a module, not a {type(result).__name__}")
        return result

    def __getattr__(self, name: str) -> Any:
        if vars(self).get("_instance") is None:
            raise AttributeError(f"the pass has no attribute {name!r}")
        return getattr(self._instance, name)


ModulePass = Pass


class Sequential(Pass):
    def __init__(
        self, passes: Iterable[Any] | None = None, opt_level: int = 0, name: str = "sequential", required: Any = None
    ) -> None:
        super().__init__(self._run, PassInfo(opt_level, name, tuple(required or ())))
        self.passes = list(passes or ())
        if not all(isinstance(step, Pass) for step in self.passes):
            raise InvalidValue("a Sequential takes passes, which are made by a call, as in [InferType()]")

    def _run(self, mod: Any, context: PassContext) -> Any:
        for step in self.passes:
            wanted = step.info.opt_level <= context.opt_level or step.info.name in context.required_pass
            if wanted and step.info.name not in context.disabled_pass:
                mod = step(mod)
        return mod


def pass_decorator(method: str, run: Callable[[Any, Any, PassContext], Any]) -> Callable[..., Any]:
    """It makes a pass of a function, or a maker of passes of a class that has `method`.

    `run(that function or method, module, context)` gives the new module.
    """

    def decorator(pass_func: Any = None, opt_level: int = 0, name: str | None = None, required: Any = None) -> Any:
        if pass_func is None:
            return functools.partial(decorator, opt_level=opt_level, name=name, required=required)
        info = PassInfo(opt_level, name or pass_func.__name__, tuple(required or ()))

        def make(*args: Any, **kwargs: Any) -> Pass:
            instance = pass_func(*args, **kwargs)
            return Pass(functools.partial(run, getattr(instance, method)), info, instance)

        return make if isinstance(pass_func, type) else Pass(functools.partial(run, pass_func), info)

    return decorator


module_pass = pass_decorator("transform_module", lambda transform, mod, context: transform(mod, context))


def PrintIR(header: str = "", show_meta_data: bool = False) -> Pass:
    def show(mod: Any, context: PassContext) -> Any:
        print(header, mod.astext(show_meta_data), sep="\n")
        return mod

    return Pass(show, PassInfo(0, "PrintIR"))


__getattr__ = missing_attribute(__name__)
