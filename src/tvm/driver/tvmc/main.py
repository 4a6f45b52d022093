"""The command `tvmc`. Its options are TVM's, some of which take several words, so they are parsed by argparse."""

from __future__ import annotations

import argparse
import dataclasses
import sys
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

import tvm
from tilewright.cli import reporting
from tilewright.cli.arrays import read_file
from tilewright.rpc.channel import parse_address
from tilewright.target.spec import KINDS
from tvm.auto_scheduler import HardwareParams
from tvm.driver.tvmc.autotuner import tune_model
from tvm.driver.tvmc.compiler import compile_model
from tvm.driver.tvmc.frontends import get_frontend_names, load_model
from tvm.driver.tvmc.model import TVMCException, TVMCModel, TVMCPackage
from tvm.driver.tvmc.result_utils import get_top_results
from tvm.driver.tvmc.runner import DEVICES, FILL_MODES, run_module
from tvm.driver.tvmc.shape_parser import parse_shape_string
from tvm.driver.tvmc.transform import Transforms
from tvm.relay.backend import Executor, Runtime

_TRACKER_PORT = 9090
_COMMON_OPTIONS = ("device", "keys", "libs", "model")
_TARGET_OPTIONS = [(kind, name) for kind, known in KINDS.items() for name in (*known.options, *_COMMON_OPTIONS)]
# They steer TVM's own search and timing.
_TUNING_HINTS = ("tuner", "early-stopping", "min-repeat-ms", "number", "repeat", "parallel", "timeout")


def main(argv: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(argv)
    try:
        with reporting():
            options.command(options)
    except KeyboardInterrupt:
        sys.exit(130)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("tvmc", description="Compiles, tunes and runs models, as classic TVM's tvmc does.")
    parser.add_argument("--version", action="version", version=tvm.__version__)
    parser.add_argument("-v", "--verbose", action="count", help=argparse.SUPPRESS)
    commands = parser.add_subparsers(required=True, metavar="{compile,tune,run}")
    for name, summary, add_options, command in [
        ("compile", "compile a model to a package", _add_compile_options, _compile),
        ("tune", "measure other kernels for a model, and log the faster", _add_tune_options, _tune),
        ("run", "run a package", _add_run_options, _run),
    ]:
        own = commands.add_parser(name, help=summary, description=summary)
        own.add_argument("-v", "--verbose", action="count", help=argparse.SUPPRESS)
        own.set_defaults(command=command)
        add_options(own)
    return parser


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.strip("[]").split(",")]


def _add_model_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("FILE", help="the model")
    add("--model-format", choices=get_frontend_names(), help="if the file's ending doesn't tell")
    add("--input-shapes", help='such as "data:[1,3,224,224] mask:[1,8]"')
    add("--target", default="llvm", help="a target string, JSON, or a file of JSON; --target-KIND-OPTION adds to it")
    for kind, name in _TARGET_OPTIONS:
        add(f"--target-{kind}-{name}", dest=f"{kind} {name}", help=argparse.SUPPRESS)
    add(
        "--desired-layout", nargs="+", metavar="LAYOUT", help="such as NCHW or NHWC:HWIO; one, or one for each operator"
    )
    add("--desired-layout-ops", nargs="+", metavar="OP", help="by default the convolutions")
    add("--mixed-precision", action="store_true", help="compute in a narrower type")
    add("--mixed-precision-ops", nargs="+", metavar="OP", help="by default nn.conv2d, nn.dense and nn.matmul")
    add("--mixed-precision-calculation-type", choices=("float16", "float32"))
    add("--mixed-precision-acc-type", choices=("float16", "float32"))


def _add_rpc_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rpc-tracker", metavar="HOST[:PORT]", help="a tracker that lends the device")
    parser.add_argument("--rpc-key", help="the key of that device")


def _add_compile_options(parser: argparse.ArgumentParser) -> None:
    _add_model_options(parser)
    add = parser.add_argument
    add("-o", "--output", default="module.tar", help="the package; by default module.tar")
    add("-f", "--output-format", choices=("so", "tar"), default="so", help="of its library; a tar needs no linker")
    add("-O", "--opt-level", type=int, choices=range(4), default=3)
    add("--tuning-records", metavar="LOG", help="a log from tvmc tune")
    add("--cross-compiler", metavar="PROGRAM", help="links the library, such as aarch64-linux-gnu-gcc")
    add("--cross-compiler-options", metavar="OPTIONS")
    add("--dump-code", metavar="FORMATS", help="any of relay,ll,asm, written beside the package")
    add("--module-name", default="default")
    add("--executor", default="graph", choices=("graph",))
    add("--runtime", default="cpp", choices=("cpp",))
    add("--executor-graph-link-params", help=argparse.SUPPRESS)
    add("--pass-config", action="append", metavar="NAME=VALUE", help="an option of the PassContext; may be repeated")
    add("--disabled-pass", type=_names, metavar="PASSES")
    add("--print-pass-times", action="store_true")
    add("--print-ir-before", type=_names, metavar="PASSES")
    add("--print-ir-after", type=_names, metavar="PASSES")


def _add_tune_options(parser: argparse.ArgumentParser) -> None:
    _add_model_options(parser)
    _add_rpc_options(parser)
    add = parser.add_argument
    add("-o", "--output", metavar="LOG", help="the log to resume and add to")
    add("--trials", type=int, default=1000, help="the most candidates to try; by default 1000")
    add("--tuning-records", metavar="LOG", help="another log to resume from")
    add("--tasks", default="all", help='such as "0,3-5"; "list" only prints them')
    add("--target-host")
    add("--log-estimated-latency", action="store_true", help="add to total_latency.tsv")
    for name in ("enable-autoscheduler", "include-simple-tasks"):
        add(f"--{name}", action="store_true", help=argparse.SUPPRESS)
    for name in [*_TUNING_HINTS, *(field.name.replace("_", "-") for field in dataclasses.fields(HardwareParams))]:
        add(f"--{name}", help=argparse.SUPPRESS)


def _add_run_options(parser: argparse.ArgumentParser) -> None:
    _add_rpc_options(parser)
    add = parser.add_argument
    add("PATH", help="a package from tvmc compile")
    add("--device", choices=DEVICES, default="cpu")
    add("-i", "--inputs", metavar="NPZ", help="arrays, by the names of the inputs")
    add("--fill-mode", choices=FILL_MODES, default="random", help="for the inputs that aren't given")
    add("-o", "--outputs", metavar="NPZ", help="gets output_0, output_1 and so on")
    add("--print-top", type=int, metavar="N", help="print the places and values of the first output's N largest")
    add("--print-time", action="store_true")
    add("--repeat", type=int, default=1, metavar="N", help="how many times are taken")
    add("--number", type=int, default=1, metavar="N", help="the runs in each")
    add("--end-to-end", action="store_true", help="count the copies of inputs and outputs too")
    add("--profile", action="store_true", help="print the time of each operator")


def _model(options: argparse.Namespace) -> TVMCModel:
    """With its transforms applied."""
    shapes = None if options.input_shapes is None else parse_shape_string(options.input_shapes)
    model = load_model(options.FILE, options.model_format, shapes)
    transforms = Transforms(*(getattr(options, field.name) for field in dataclasses.fields(Transforms)))
    return TVMCModel(transforms.apply(model.mod), model.params)


def _target_options(options: argparse.Namespace) -> dict[str, dict[str, str]]:
    given = defaultdict[str, dict[str, str]](dict)
    for kind, name in _TARGET_OPTIONS:
        if (value := getattr(options, f"{kind} {name}")) is not None:
            given[kind][name] = value
    return given


def _tracker(options: argparse.Namespace) -> tuple[str | None, int]:
    if bool(options.rpc_tracker) != bool(options.rpc_key):
        raise TVMCException("--rpc-tracker and --rpc-key go together")
    return (
        parse_address(options.rpc_tracker)
        if ":" in (options.rpc_tracker or "")
        else (options.rpc_tracker, _TRACKER_PORT)
    )


def _compile(options: argparse.Namespace) -> None:
    compile_model(
        _model(options),
        options.target,
        options.opt_level,
        Executor(options.executor),
        Runtime(options.runtime),
        options.tuning_records,
        options.output,
        options.cross_compiler,
        options.cross_compiler_options,
        options.output_format,
        options.dump_code,
        disabled_pass=options.disabled_pass,
        pass_context_configs=options.pass_config,
        additional_target_options=_target_options(options),
        mod_name=options.module_name,
        print_pass_times=options.print_pass_times,
        print_ir_before=options.print_ir_before,
        print_ir_after=options.print_ir_after,
    )


def _tune(options: argparse.Namespace) -> None:
    if not (options.output or "list" in options.tasks):
        raise TVMCException("name the log to write with --output")
    host, port = _tracker(options)
    tune_model(
        _model(options),
        options.target,
        options.output,
        options.tuning_records,
        rpc_key=options.rpc_key,
        hostname=host,
        port=port,
        trials=options.trials,
        target_host=options.target_host,
        log_estimated_latency=options.log_estimated_latency,
        additional_target_options=_target_options(options),
        tasks_filter=options.tasks,
    )


def _run(options: argparse.Namespace) -> None:
    inputs = read_file(options.inputs) if options.inputs else {}
    if isinstance(inputs, np.ndarray):
        raise TVMCException(f"{options.inputs} holds an array with no name; save it with numpy.savez(path, NAME=array)")
    result = run_module(
        TVMCPackage(options.PATH),
        options.device,
        *_tracker(options),
        options.rpc_key,
        inputs,
        options.fill_mode,
        options.print_time,
        options.repeat,
        options.number,
        options.profile,
        options.end_to_end,
    )
    if options.outputs:
        result.save(options.outputs)
    if options.print_time:
        print(result.format_times())
    if options.print_top:
        print(get_top_results(result, options.print_top))
