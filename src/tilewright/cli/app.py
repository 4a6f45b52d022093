"""The commands' arguments and help. The work is imported late, so that `--help` answers at once."""

from pathlib import Path
from typing import Annotated

import typer

import tilewright as tw
from tilewright.cli.rpc import rpc_app

app = typer.Typer(
    help="Compile ONNX, TFLite, PyTorch and language models to fast native code, and run them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(rpc_app, name="rpc")

ModelFile = Annotated[
    Path, typer.Argument(metavar="MODEL", help="An ONNX, TFLite or .pt2 file, or a compiled .tw file.")
]
_LANGUAGE_MODEL = "a name on the Hugging Face Hub, a folder of safetensors or a .gguf file"
AnyModel = Annotated[
    Path,
    typer.Argument(metavar="MODEL", help=f"An ONNX, TFLite, .pt2 or .tw file, or a language model: {_LANGUAGE_MODEL}."),
]
InputFiles = Annotated[
    list[str] | None,
    typer.Argument(metavar="INPUT", help="A .npz of named arrays, NAME=FILE.npy, or .npy files in input order."),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="NAME=1x3x224x224", help="Fix an input's shape. Repeat it for each input."),
]
Threads = Annotated[int | None, typer.Option(min=1, metavar="N", help="Threads to use; by default, one for each core.")]
Target = Annotated[
    str | None,
    typer.Option("--target", metavar="NAME", help="What to compile for; by default 'cpu', which is this machine."),
]
Precision = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Let a float32 model compute in float16, bfloat16, tf32, int8 or float8."),
]
Calibration = Annotated[
    Path | None, typer.Option(metavar="FILE.npz", help="Typical inputs, on which to quantise to int8 or float8.")
]
MaxError = Annotated[
    float | None, typer.Option(metavar="X", help="The most relative error that quantising may leave; by default 0.1.")
]
Weights = Annotated[
    str | None, typer.Option(metavar="NAME", help="Quantise dense layers and embeddings to int8 or int4.")
]
Context = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="The most tokens that a language model's sequence may have.")
]
PromptTokens = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="The length of a language model's prompt; by default 512.")
]
Batch = Annotated[int | None, typer.Option(min=1, metavar="N", help="Sequences that a language model runs at once.")]
Runs = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Runs to time; by default, as many as fit in a second.")
]
Remote = Annotated[
    str | None, typer.Option(metavar="[KEY@]HOST:PORT", help="Run on an RPC server; with KEY@, one from that tracker.")
]
Log = Annotated[Path | None, typer.Option(metavar="FILE", help="Use the kernels that 'tune' found, from its log.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, for scripts.")]


def show_version(asked: bool) -> None:
    if asked:
        print(f"tilewright {tw.__version__}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool, typer.Option("--version", callback=show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


@app.command()
def demo(target: Target = None, threads: Threads = None, as_json: Json = False) -> None:
    """Compile, check and time a built-in ResNet-18."""
    from tilewright.cli import commands

    commands.demo(commands.Settings(target, threads), as_json)


@app.command("compile")
def compile_model(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX, TFLite or .pt2 file, or a language model.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A .tw file, by default beside MODEL, or a .so.")
    ] = None,
    shapes: Shapes = None,
    target: Target = None,
    precision: Precision = None,
    calibration: Calibration = None,
    max_error: MaxError = None,
    weights: Weights = None,
    context: Context = None,
    state: Annotated[
        list[str] | None,
        typer.Option(metavar="INPUT=OUTPUT", help="Make an input state, which the output replaces. Repeat for each."),
    ] = None,
    max_sizes: Annotated[
        list[str] | None, typer.Option("--max-size", metavar="SIZE=N", help="Bound an open size. Repeat it for each.")
    ] = None,
    log: Log = None,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Compile a model to a .tw file, or to a library for C."""
    from tilewright.cli import commands

    settings = commands.Settings(
        target,
        threads,
        shapes,
        precision,
        log=log,
        state=state,
        max_sizes=max_sizes,
        weights=weights,
        context=context,
        calibration=calibration,
        max_error=max_error,
    )
    commands.compile_model(model, output, settings, as_json)


@app.command()
def run(
    model: ModelFile,
    inputs: InputFiles = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A .npz for all outputs, or a .npy if there is only one.")
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Compare with ONNX's reference, and name the first node that differs.")
    ] = False,
    tolerance: Annotated[
        float | None, typer.Option(metavar="X", help="For --check: a part of each tensor's largest magnitude.")
    ] = None,
    shapes: Shapes = None,
    target: Target = None,
    precision: Precision = None,
    calibration: Calibration = None,
    max_error: MaxError = None,
    weights: Weights = None,
    log: Log = None,
    threads: Threads = None,
    remote: Remote = None,
    as_json: Json = False,
) -> None:
    """Run a model once, on arrays from .npy or .npz files."""
    from tilewright.cli import commands

    commands.run(
        model,
        inputs or [],
        output,
        commands.Settings(
            target,
            threads,
            shapes,
            precision,
            remote,
            log,
            weights=weights,
            calibration=calibration,
            max_error=max_error,
        ),
        as_json,
        check=check,
        tolerance=tolerance,
    )


@app.command()
def chat(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help=f"A .tw file from 'compile', {_LANGUAGE_MODEL}.")],
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system message.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, metavar="N", help="The most tokens of a reply.")] = None,
    temperature: Annotated[float, typer.Option(metavar="X", help="At 0, each token is the likeliest.")] = 0.0,
    top_k: Annotated[int | None, typer.Option(metavar="N", help="Draw among the N likeliest tokens.")] = None,
    top_p: Annotated[
        float | None, typer.Option(metavar="X", help="Draw among the likeliest tokens whose chances add up to X.")
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Makes the draws repeat.")] = None,
    target: Target = None,
    weights: Weights = None,
    context: Context = None,
    threads: Threads = None,
) -> None:
    """Talk with a language model. Each line of input is a message."""
    from tilewright.cli import commands
    from tilewright.llm.settings import Sampling

    settings = commands.Settings(target, threads, weights=weights, context=context)
    commands.chat(model, settings, system, Sampling(temperature, top_k, top_p, seed), max_tokens)


@app.command()
def bench(
    model: AnyModel,
    inputs: InputFiles = None,
    runs: Runs = None,
    shapes: Shapes = None,
    target: Target = None,
    precision: Precision = None,
    calibration: Calibration = None,
    max_error: MaxError = None,
    weights: Weights = None,
    context: Context = None,
    prompt_tokens: PromptTokens = None,
    new_tokens: Annotated[
        int | None, typer.Option(min=2, metavar="N", help="Tokens that a language model adds; by default 64.")
    ] = None,
    batch: Batch = None,
    log: Log = None,
    threads: Threads = None,
    remote: Remote = None,
    as_json: Json = False,
) -> None:
    """Time a model. Inputs that aren't given are made up."""
    from tilewright.cli import commands

    settings = commands.Settings(
        target,
        threads,
        shapes,
        precision,
        remote,
        log,
        weights=weights,
        context=context,
        calibration=calibration,
        max_error=max_error,
    )
    commands.bench(model, inputs or [], runs, settings, commands.Tokens(prompt_tokens, new_tokens, batch), as_json)


@app.command()
def profile(
    model: AnyModel,
    inputs: InputFiles = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Also write a page with a timeline and a roofline plot.")
    ] = None,
    trace: Annotated[
        Path | None, typer.Option(metavar="FILE.json", help="Also write a trace for Perfetto or chrome://tracing.")
    ] = None,
    in_order: Annotated[bool, typer.Option("--in-order", help="List steps as they run, not slowest first.")] = False,
    runs: Runs = None,
    shapes: Shapes = None,
    target: Target = None,
    precision: Precision = None,
    calibration: Calibration = None,
    max_error: MaxError = None,
    weights: Weights = None,
    context: Context = None,
    prompt_tokens: PromptTokens = None,
    batch: Batch = None,
    prefill: Annotated[
        bool, typer.Option("--prefill", help="Profile a language model on its prompt, not on the token after it.")
    ] = False,
    log: Log = None,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Time each kernel of a model against the measured roofline."""
    from tilewright.cli import commands

    settings = commands.Settings(
        target,
        threads,
        shapes,
        precision,
        log=log,
        weights=weights,
        context=context,
        calibration=calibration,
        max_error=max_error,
    )
    tokens = commands.Tokens(prompt_tokens, batch=batch, prefill=prefill)
    commands.profile(
        model, inputs or [], runs, settings, tokens, trace=trace, html=html, in_order=in_order, as_json=as_json
    )


@app.command()
def tune(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX, TFLite or .pt2 file.")],
    inputs: InputFiles = None,
    budget: Annotated[str, typer.Option(metavar="TIME", help="How long to tune, such as 90s, 5m or 1h.")] = "5m",
    trials: Annotated[int | None, typer.Option(min=1, metavar="N", help="Stop sooner, after so many trials.")] = None,
    log: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The log to resume and add to; by default MODEL.tune.log.")
    ] = None,
    shapes: Shapes = None,
    target: Target = None,
    precision: Precision = None,
    threads: Threads = None,
    remote: Remote = None,
    cluster: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Run the trials on a Ray cluster.")] = None,
    as_json: Json = False,
) -> None:
    """Measure other kernels for a model, and log those that make it faster."""
    from tilewright.cli import commands, tune

    settings = commands.Settings(target, threads, shapes, precision, remote, log)
    tune.tune(model, inputs or [], settings, budget=budget, trials=trials, cluster=cluster, as_json=as_json)


@app.command()
def inspect(
    model: AnyModel,
    compiles: Annotated[
        bool, typer.Option("--compile", help="Also compile it, and list its fused steps and its arena.")
    ] = False,
    source: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Also write the generated source of its kernels there.")
    ] = None,
    shapes: Shapes = None,
    target: Target = None,
    precision: Precision = None,
    calibration: Calibration = None,
    max_error: MaxError = None,
    weights: Weights = None,
    context: Context = None,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """List a model's inputs, outputs and operators, or what it compiles to."""
    from tilewright.cli import commands, inspection

    settings = commands.Settings(
        target,
        threads,
        shapes or None,
        precision,
        weights=weights,
        context=context,
        calibration=calibration,
        max_error=max_error,
    )
    inspection.inspect(model, settings, compiles, source, as_json)


@app.command()
def devices(as_json: Json = False) -> None:
    """List the devices that models can run on here."""
    from tilewright.cli import commands

    commands.devices(as_json)
