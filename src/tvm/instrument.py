"""Instruments, which a `PassContext` tells about each pass that runs in it."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tvm._views import Object

if TYPE_CHECKING:
    from tvm.ir import IRModule
    from tvm.transform import PassInfo


class PassInstrument(Object):
    """Override any of its methods, in a subclass or in a class marked with `pass_instrument`."""

    @property
    def name(self) -> str:
        return vars(self).get("name", type(self).__name__)

    @name.setter
    def name(self, name: str) -> None:
        vars(self)["name"] = name

    def enter_pass_ctx(self) -> None:
        """Called as the context is entered."""

    def exit_pass_ctx(self) -> None:
        """Called as the context is left."""

    def should_run(self, mod: IRModule, info: PassInfo) -> bool:
        """A pass runs if every instrument agrees, or if the context requires it."""
        return True

    def run_before_pass(self, mod: IRModule, info: PassInfo) -> None:
        """Given the module that the pass is about to get."""

    def run_after_pass(self, mod: IRModule, info: PassInfo) -> None:
        """Given the module that the pass made."""


def pass_instrument(pi_cls: type | None = None) -> Any:
    """Makes a `PassInstrument` of a class that has any of its methods."""
    if pi_cls is None:
        return pass_instrument
    if not isinstance(pi_cls, type):
        raise TypeError(f"pass_instrument marks a class, not a {type(pi_cls).__name__}")
    members = {"__module__": pi_cls.__module__, "__doc__": pi_cls.__doc__}
    return pi_cls if issubclass(pi_cls, PassInstrument) else type(pi_cls.__name__, (pi_cls, PassInstrument), members)


@dataclass
class _Timing:
    name: str
    start: float = field(default_factory=time.perf_counter)
    seconds: float = 0.0
    inner: list[_Timing] = field(default_factory=list)

    def lines(self, depth: int, around: float, total: float) -> Iterator[str]:
        own = self.seconds - sum(each.seconds for each in self.inner)
        shares = "; ".join(f"{self.seconds / (whole or 1):.2%}" for whole in (total, around))
        yield "\t" * depth + f"{self.name}: {self.seconds * 1e6:.0f}us [{own * 1e6:.0f}us] ({shares})\n"
        for each in self.inner:
            yield from each.lines(depth + 1, self.seconds, total)


class PassTimingInstrument(PassInstrument):
    """Times each pass. The times are dropped when the context is left."""

    def __init__(self) -> None:
        self._running = [_Timing("")]

    def exit_pass_ctx(self) -> None:
        self._running = [_Timing("")]

    def run_before_pass(self, mod: IRModule, info: PassInfo) -> None:
        timing = _Timing(info.name)
        self._running[-1].inner.append(timing)
        self._running.append(timing)

    def run_after_pass(self, mod: IRModule, info: PassInfo) -> None:
        while len(self._running) > 1:  # a pass that raised an error is still there
            timing = self._running.pop()
            timing.seconds = time.perf_counter() - timing.start
            if timing.name == info.name:
                return

    @staticmethod
    def render() -> str:
        """A line for each pass of the current context: its time, that without the passes within it, and its share of
        all the time and of the pass around it."""
        from tvm.transform import PassContext

        timers = [each for each in PassContext.current().instruments if isinstance(each, PassTimingInstrument)]
        timings = timers[0]._running[0].inner if timers else []
        total = sum(each.seconds for each in timings)
        return "".join(line for each in timings for line in each.lines(0, total, total))


class PassPrintingInstrument(PassInstrument):
    def __init__(self, print_before_pass_names: Collection[str], print_after_pass_names: Collection[str]) -> None:
        self.print_before_pass_names, self.print_after_pass_names = print_before_pass_names, print_after_pass_names

    def run_before_pass(self, mod: IRModule, pass_info: PassInfo) -> None:
        if pass_info.name in self.print_before_pass_names:
            print(f"Print IR before: {pass_info.name}\n{mod}\n")

    def run_after_pass(self, mod: IRModule, pass_info: PassInfo) -> None:
        if pass_info.name in self.print_after_pass_names:
            print(f"Print IR after: {pass_info.name}\n{mod}\n")


class PrintBeforeAll(PassInstrument):
    def run_before_pass(self, mod: IRModule, info: PassInfo) -> None:
        print(f"Before Running Pass: {info}\n{mod}")


class PrintAfterAll(PassInstrument):
    def run_after_pass(self, mod: IRModule, info: PassInfo) -> None:
        print(f"After Running Pass: {info}\n{mod}")
