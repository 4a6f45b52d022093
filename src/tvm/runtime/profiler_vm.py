"""A virtual machine that also times each step."""

from __future__ import annotations

from tvm._vm.machine import ENTRY
from tvm.error import refuse_options
from tvm.runtime.profiling import Report
from tvm.runtime.vm import VirtualMachine


def enabled() -> bool:
    return True


class VirtualMachineProfiler(VirtualMachine):
    def profile(self, *args: object, func_name: str = ENTRY, collectors: object = None, **kwargs: object) -> Report:
        """A step in a loop has one row, with the time of all its turns."""
        refuse_options("profile", collectors=collectors)
        if args or kwargs:
            self.set_input(func_name, *args, **kwargs)
        return Report.from_json(self.module["profile"](func_name))

    def get_stat(self, sort_by_time: bool = True) -> str:
        """The table of a run on the inputs that were last set."""
        return self.profile().table(sort=sort_by_time)
