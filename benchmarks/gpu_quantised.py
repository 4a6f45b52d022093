"""ViT-B/16 at batch 32 in float8 and int8, beside our own float16: `python -m benchmarks.gpu_quantised`.

Calibration runs on the CPU, and takes minutes.
"""

from __future__ import annotations

import argparse
import functools
import statistics

import torch

import tilewright as tw
from benchmarks import console, networks
from benchmarks.gpu import build, describe_machine, race, relative_error

PRECISIONS = ("float8", "int8")
MAX_ERROR = 1.0
"""Seeded weights make a model more sensitive than training does, and the default limit would leave layers wide."""


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    console.add_names(parser, "--precisions", PRECISIONS, list(PRECISIONS))
    options = parser.parse_args()
    machine = describe_machine("against float16")
    network = build("vit-batch32")
    module, images = network.source.eval(), network.inputs["input"]
    compile_model = functools.partial(tw.compile, module, "cuda", example_inputs=(images,))
    models = {"float16": compile_model(precision="float16")}
    feeds = [{models["float16"].inputs[0].name: networks.images(len(images)).numpy()}]
    for precision in options.precisions:
        console.progress(f"Calibrating for {precision}")
        models[precision] = compile_model(precision=precision, calibration=feeds, max_error=MAX_ERROR)

    torch.backends.cudnn.allow_tf32 = False
    images = images.cuda()
    expected = module.cuda()(images)
    errors = {name: relative_error(torch.from_dlpack(model(images)), expected) for name, model in models.items()}
    rounds = race({name: functools.partial(model, images) for name, model in models.items()})
    seconds = {name: statistics.median(times) for name, times in rounds.items()}
    rows = [
        [x, f"{seconds[x] * 1e3:.3f}", f"{seconds['float16'] / seconds[x]:.2f}", f"{errors[x]:.1e}"] for x in models
    ]
    print(machine)
    console.print_table("ViT-B/16 at batch 32", ["precision", "ms", "float16's time ÷ its", "error"], rows)


if __name__ == "__main__":
    main()
