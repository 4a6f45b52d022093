"""Passes over modules, and the context that they run in."""

from __future__ import annotations

import functools
import importlib
import numbers
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from tvm._config import check_config, option_types
from tvm._modules import missing_member
from tvm._scopes import Scope, innermost
from tvm._views import Object
from tvm.error import InvalidValue, refuse_options
from tvm.instrument import PassInstrument

if TYPE_CHECKING:
    from tvm.ir import IRModule

Transform: TypeAlias = "Callable[[IRModule, PassContext], IRModule]"
Trace: TypeAlias = "Callable[[IRModule, PassInfo, bool], object]"


class PassContext(Scope, Object):
    """It chooses the passes of a `Sequential`. A model is optimised in full at every level but 0.

    `trace(module, info, is_before)` is called around each pass. Anything else given as `trace` starts the trace stack,
    which passes may use to hand notes to each other.
    """

    opt_level: int
    required_pass: list[str]
    disabled_pass: list[str]
    instruments: list[PassInstrument]
    config: dict[str, Any]
    trace_stack: list[object]
    num_evals: int
    _database: object

    def __init__(
        self,
        opt_level: int = 2,
        required_pass: Iterable[str] | None = None,
        disabled_pass: Iterable[str] | None = None,
        instruments: Iterable[PassInstrument] | None = None,
        config: Mapping[str, Any] | None = None,
        trace: Trace | object = None,
        trace_stack: Iterable[object] | None = None,
        make_traceable: Iterable[str] | None = None,
        num_evals: int = 0,
        tuning_api_database: object = None,
        *,
        fallback_device: Any = None,
    ) -> None:
        if not isinstance(opt_level, numbers.Integral):
            raise InvalidValue(f"opt_level must be a whole number, not {opt_level!r}")
        if callable(instruments):  # where the trace stood in 0.7
            instruments, trace = None, instruments
        refuse_options("PassContext", make_traceable=make_traceable)
        self.opt_level = int(opt_level)
        self.fallback_device: object = fallback_device
        self.required_pass = _names(required_pass, "required_pass")
        self.disabled_pass = _names(disabled_pass, "disabled_pass")
        self.instruments = _instruments(instruments)
        self.config = dict(config or {})
        self.trace: Trace | None = trace if callable(trace) else None
        self.trace_stack = list(trace_stack or ([] if trace is None or callable(trace) else [trace]))
        self.num_evals = num_evals
        self._database = tuning_api_database
        check_config(self.config)

    @staticmethod
    def current() -> PassContext:
        return innermost(PassContext) or _OUTERMOST

    @staticmethod
    def list_configs() -> dict[str, dict[str, str]]:
        return {name: {"type": kind} for name, kind in option_types().items()}

    def __enter__(self) -> PassContext:
        self._enter_instruments()
        return super().__enter__()

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        self._exit_instruments()

    def override_instruments(self, instruments: Iterable[PassInstrument] | None) -> None:
        following = _instruments(instruments)
        self._exit_instruments()
        self.instruments = following
        self._enter_instruments()

    def _enter_instruments(self) -> None:
        """If one fails, those before it are left again, and the context has no instruments any more."""
        waiting, self.instruments = self.instruments, []
        try:
            for instrument in waiting:
                instrument.enter_pass_ctx()
                self.instruments.append(instrument)
        except BaseException:
            self.override_instruments(None)
            raise

    def _exit_instruments(self) -> None:
        entered, self.instruments = self.instruments, []
        for instrument in entered:
            instrument.exit_pass_ctx()
        self.instruments = entered

    def push_trace(self, trace: object) -> None:
        self.trace_stack.append(trace)

    def pop_trace(self, return_current: bool = True) -> object:
        current = self.get_current_trace()
        self.trace_stack.pop()
        return current if return_current else None

    def get_current_trace(self) -> object:
        if not self.trace_stack:
            raise InvalidValue("the trace stack is empty")
        return self.trace_stack[-1]

    def get_trace_stack(self) -> list[object]:
        return list(self.trace_stack)

    def get_trace_stack_size(self) -> int:
        return len(self.trace_stack)

    def set_num_evals(self, num: int) -> None:
        self.num_evals = num

    def inc_num_evals(self, num: int) -> None:
        self.num_evals += num

    def get_tuning_api_database(self) -> object:
        return self._database

    __getattr__ = missing_member("tvm.ir.transform.PassContext")

    def __repr__(self) -> str:
        fields = ("opt_level", "required_pass", "disabled_pass", "instruments", "config")
        return f"PassContext({', '.join(f'{name}={getattr(self, name)}' for name in fields)})"


def _names(names: Iterable[str] | None, what: str) -> list[str]:
    if isinstance(names, str) or not isinstance(names, Iterable | None):
        raise TypeError(f"{what} must be a list of names, not {names!r}")
    return list(names or ())


def _instruments(instruments: Iterable[PassInstrument] | None) -> list[PassInstrument]:
    given = list(instruments or ())
    for each in given:
        if not isinstance(each, PassInstrument):
            raise InvalidValue(f"{each!r} is no instrument; give an instance of a class marked with @pass_instrument")
    return given


_OUTERMOST = PassContext()


@dataclass
class PassInfo(Object):
    """A `Sequential` runs the passes named in `required` before this one."""

    opt_level: int
    name: str
    required: Sequence[str] | None = None
    traceable: bool = False

    def __post_init__(self) -> None:
        self.required = _names(self.required, "required")

    def __str__(self) -> str:
        return f"pass name: {self.name}, opt_level: {self.opt_level}, required passes: {self.required}"


class Pass(Object):
    """`transform(module, context)` gives the new module."""

    def __init__(self, transform: Transform, info: PassInfo) -> None:
        self._transform, self.info = transform, info

    def __call__(self, mod: IRModule) -> IRModule:
        from tvm.ir import IRModule

        info, context = self.info, PassContext.current()
        if not isinstance(mod, IRModule):
            raise InvalidValue(f"{info.name} takes a module, not a {type(mod).__name__}; IRModule.from_expr makes one")
        if info.name not in context.required_pass:
            votes = [instrument.should_run(mod, info) for instrument in context.instruments]
            if not all(votes):
                return mod
        for instrument in context.instruments:
            instrument.run_before_pass(mod, info)
        if context.trace:
            context.trace(mod, info, True)
        result = self._transform(mod, context)
        if not isinstance(result, IRModule):
            raise InvalidValue(f"the pass {info.name} must return a module, not a {type(result).__name__}")
        if context.trace:
            context.trace(result, info, False)
        for instrument in context.instruments:
            instrument.run_after_pass(result, info)
        return result

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.info})"


class ModulePass(Pass):
    pass


class Sequential(Pass):
    def __init__(
        self,
        passes: Iterable[Pass] | None = None,
        opt_level: int = 0,
        name: str = "sequential",
        required: Sequence[str] | None = None,
        traceable: bool = False,
    ) -> None:
        super().__init__(self._run, PassInfo(opt_level, name, required, traceable))
        self.passes = list(passes or ())
        if not all(isinstance(step, Pass) for step in self.passes):
            raise InvalidValue("a Sequential takes passes, which are made by a call, as in [InferType()]")

    def _run(self, mod: IRModule, context: PassContext) -> IRModule:
        for step in self.passes:
            wanted = step.info.opt_level <= context.opt_level or step.info.name in context.required_pass
            if wanted and step.info.name not in context.disabled_pass:
                for name in step.info.required or ():
                    mod = _pass_named(name, step)(mod)
                mod = step(mod)
        return mod


def _pass_named(name: str, wanted_by: Pass) -> Pass:
    make = getattr(importlib.import_module("tvm.relay.transform"), name.rpartition(".")[2], None)
    if make is None:
        raise InvalidValue(f"the pass {wanted_by.info.name} requires {name!r}, which is not in relay.transform")
    return make()


def make_pass(kind: type[Pass], method: str, definition: Any, info: PassInfo) -> Any:
    """A pass of a function, or a class of passes of a class that has `method`."""
    if not isinstance(definition, type):
        return kind(definition, info)

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        self._instance = definition(*args, **kwargs)
        kind.__init__(self, getattr(self._instance, method), info)

    def __getattr__(self: Any, name: str) -> Any:
        return getattr(vars(self).get("_instance"), name)

    members = {"__init__": __init__, "__getattr__": __getattr__, "__module__": definition.__module__}
    return type(definition.__name__, (kind,), {**members, "__doc__": definition.__doc__})


def module_pass(
    pass_func: Any = None,
    opt_level: int | None = None,
    name: str | None = None,
    required: Sequence[str] | None = None,
    traceable: bool = False,
) -> Any:
    """Marks a function `(module, context)`, or a class with such a method `transform_module`."""
    if pass_func is None:
        return functools.partial(module_pass, opt_level=opt_level, name=name, required=required, traceable=traceable)
    info = PassInfo(opt_level or 0, name or pass_func.__name__, required, traceable)
    return make_pass(ModulePass, "transform_module", pass_func, info)


def ApplyPassToFunction(
    transform: Pass, func_name_regex: str, error_if_no_function_matches_regex: bool = False
) -> Pass:
    """Of what `transform` makes, the functions whose whole names match are kept, and any new ones."""

    def run(mod: IRModule, context: PassContext) -> IRModule:
        others = {name: f for name, f in mod.by_name.items() if not re.fullmatch(func_name_regex, name)}
        if len(others) < len(mod.by_name):
            return mod.with_functions({**transform(mod.clone()).by_name, **others})
        if error_if_no_function_matches_regex:
            raise InvalidValue(f"no function's name matches {func_name_regex!r}; the module has {list(others)}")
        return mod

    return ModulePass(run, PassInfo(0, f"ApplyPassTo{func_name_regex}"))


def PrintIR(header: str = "", show_meta_data: bool = False) -> Pass:
    def show(mod: IRModule, context: PassContext) -> IRModule:
        print(header, mod.astext() if show_meta_data else mod, sep="\n")
        return mod

    return ModulePass(show, PassInfo(0, "PrintIR"))
