"""tvmc compile."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence

from tilewright.files import atomic_write
from tvm import autotvm, relay
from tvm._config import option_types, require_known
from tvm._graph.factory import GraphExecutorFactoryModule
from tvm.driver.tvmc.model import FilePath, Linker, TVMCModel, TVMCPackage
from tvm.driver.tvmc.target import TargetOptions, target_from_cli
from tvm.driver.tvmc.transform import Transforms
from tvm.error import InvalidValue, refuse_options
from tvm.instrument import PassInstrument, PassPrintingInstrument, PassTimingInstrument
from tvm.relay.backend import Executor, Runtime
from tvm.runtime.vm import Executable
from tvm.target import Target
from tvm.transform import PassContext

_DUMPS = ("relay", "ll", "asm")
_SWITCHES = {"true": 1, "false": 0}


def compile_model(
    tvmc_model: TVMCModel,
    target: Target | str,
    opt_level: int = 3,
    executor: Executor | None = None,
    runtime: Runtime | None = None,
    tuning_records: FilePath | None = None,
    package_path: FilePath | None = None,
    cross: Linker | None = None,
    cross_options: str | None = None,
    output_format: str = "so",
    dump_code: Sequence[str] | str | None = None,
    dump_offloads: str = "",
    target_host: Target | str | None = None,
    disabled_pass: Sequence[str] | None = None,
    pass_context_configs: Sequence[str] | None = None,
    additional_target_options: TargetOptions | None = None,
    use_vm: bool = False,
    mod_name: str | None = "default",
    workspace_pools: object = None,
    print_pass_times: bool = False,
    print_ir_before: Sequence[str] | None = None,
    print_ir_after: Sequence[str] | None = None,
    instruments: Sequence[PassInstrument] | None = None,
    desired_layout: str | Sequence[str] | None = None,
    desired_layout_ops: Sequence[str] | None = None,
    mixed_precision: bool = False,
    mixed_precision_ops: Sequence[str] | None = None,
    mixed_precision_calculation_type: str | None = None,
    mixed_precision_acc_type: str | None = None,
) -> TVMCPackage:
    """Without `tuning_records`, it applies those that `tune` left with the model. Dumps go beside the package."""
    refuse_options("tvmc.compile", dump_offloads=dump_offloads, workspace_pools=workspace_pools)
    dumps = [each.strip() for each in dump_code.split(",")] if isinstance(dump_code, str) else list(dump_code or ())
    if unknown := [each for each in dumps if each and each not in _DUMPS]:
        raise InvalidValue(f"can't dump the code as {unknown[0]!r}; the formats are {', '.join(_DUMPS)}")
    chosen = Target(target_from_cli(target, additional_target_options)[0], target_host)
    precision = mixed_precision, mixed_precision_ops, mixed_precision_calculation_type, mixed_precision_acc_type
    mod, params = Transforms(desired_layout, desired_layout_ops, *precision).apply(tvmc_model.mod), tvmc_model.params
    if not tuning_records and os.path.exists(tvmc_model.default_tuning_records_path()):
        tuning_records = tvmc_model.default_tuning_records_path()

    timer, watchers = PassTimingInstrument(), list(instruments or ())
    if print_pass_times:
        watchers.append(timer)
    if print_ir_before or print_ir_after:
        watchers.append(PassPrintingInstrument(print_ir_before or (), print_ir_after or ()))
    config = dict(map(_option, pass_context_configs or ()))
    context = PassContext(opt_level, disabled_pass=disabled_pass, instruments=watchers, config=config)
    with autotvm.apply_history_best(tuning_records) if tuning_records else contextlib.nullcontext(), context:
        built: GraphExecutorFactoryModule | Executable
        if use_vm:
            built = relay.vm.compile(mod, chosen, params=params)
        else:
            built = relay.build(mod, chosen, executor=executor, runtime=runtime, params=params, mod_name=mod_name)
        if print_pass_times:
            print(timer.render())

    texts = {each: str(mod) if each == "relay" else built.lib.get_source(each) for each in dumps if each}
    path = tvmc_model.export_package(built, package_path, cross, cross_options, output_format)
    for ending, text in texts.items():
        with atomic_write(f"{path}.{ending}") as file:
            file.write(text.encode())
    return TVMCPackage(path)


def _option(text: str) -> tuple[str, int | str]:
    """From "name=value"."""
    name, _, value = (part.strip() for part in text.partition("="))
    require_known([name], option_types(), "PassContext")
    if option_types()[name] != "IntImm":
        return name, value
    if not (value.lower() in _SWITCHES or value.removeprefix("-").isdecimal()):
        raise InvalidValue(f"the option {name} takes true, false or a whole number, as in {name}=1, not {value!r}")
    return name, _SWITCHES[value.lower()] if value.isalpha() else int(value)
