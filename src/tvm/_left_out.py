"""What classic TVM has and we leave out, and why. Touching or importing one of these raises an error made from this."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class LeftOut:
    what: str
    instead: str
    names: dict[str, str]
    """For each module or class of TVM, its members that are left out, with all that they hold. `*` matches any text.
    A key that ends in `.*` means that module and everything beneath it. A name that we do have is not affected."""
    planned: bool = False


LEFT_OUT = [
    LeftOut(
        "TVMScript",
        "Write tensor expressions with a schedule, or te.extern with tir.ir_builder.",
        {
            "tvm.*": "script hybrid",
            "tvm.runtime": "script_printer",
        },
    ),
    LeftOut(
        "TensorIR and its passes",
        "Write tensor expressions with a schedule, or te.extern with tir.ir_builder.",
        {
            "tvm": "arith ir_pass",
            "tvm.te.*": "create_prim_func extern_primfunc",
            "tvm.testing": "tir",
            "tvm.tir": "Schedule PrimFunc analysis schedule stmt_functor transform usmp",
        },
    ),
    LeftOut(
        "Relax",
        "Use Relay, or tilewright.compile on an ONNX or PyTorch model.",
        {
            "tvm": "dlight relax",
            "tvm.contrib": "msc",
            "tvm.runtime": "disco relax_vm",
        },
    ),
    LeftOut(
        "MetaSchedule",
        "Use autotvm, or `tilewright tune`.",
        {
            "tvm": "meta_schedule",
        },
    ),
    LeftOut(
        "microTVM",
        "`tilewright export` makes a library that C programs can call.",
        {
            "tvm": "micro",
            "tvm.testing": "aot usmp",
        },
    ),
    LeftOut(
        "algebraic data types",
        "Use tuples, and tensors with Any() for a length.",
        {
            "tvm.ir": "adt",
            "tvm.relay.testing": "count make_nat_expr make_nat_value nat",
            "tvm.relay": "adt",
        },
    ),
    LeftOut(
        "external code generators",
        "Tilewright compiles the whole model itself; a target's -libs= calls vendors' libraries.",
        {
            "tvm.contrib": "cutlass mrvl target",
            "tvm.relay": "collage",
            "tvm.relay.backend": "contrib",
            "tvm.relay.testing": "byoc",
        },
    ),
    LeftOut(
        "an importer of another framework",
        "Export the model to ONNX, and use relay.frontend.from_onnx.",
        {
            "tvm.relay.frontend": "caffe caffe2 coreml darknet paddlepaddle",
            "tvm.relay.frontend.*": "from_caffe from_caffe2 from_coreml from_darknet from_paddle",
            "tvm.relay.testing": "darknet yolo_detection",
        },
    ),
    LeftOut(
        "hardware that Tilewright has no back end for",
        "docs/targets.md lists the devices that it has.",
        {
            "tvm.contrib": "hexagon",
        },
    ),
    LeftOut(
        "the internals of TVM's compiler",
        "Tilewright's own compiler does that work: see docs/architecture.md.",
        {
            # The top level, runtime, target and the tools.
            #
            # tvm.ir and Relay's language.
            #
            # Relay's passes and patterns.
            #
            # Relay's operators.
            #
            # topi.
            #
            # relay.testing and relay.quantize.
            "tvm.relay.testing.*": "OUTPUT_VAR_NAME PROLOGUE PythonConverter to_python",
        },
    ),
    LeftOut(
        "the auto-scheduler",
        "Use autotvm, or `tilewright tune`.",
        {"tvm": "auto_scheduler", "tvm.testing": "auto_scheduler"},
        planned=True,
    ),
    LeftOut(
        "tuning a model's layouts",
        "`tilewright tune` tunes a whole model.",
        {"tvm.autotvm.*": "graph_tuner apply_graph_best ApplyGraphBest"},
        planned=True,
    ),
    LeftOut("tvmc", "Use the `tilewright` command.", {"tvm.driver": "tvmc"}, planned=True),
    LeftOut(
        "tensor cores in schedules",
        "Whole models use tensor cores by themselves.",
        {"tvm.tir.*": "tvm_bmma_sync tvm_fill_fragment tvm_load_matrix_sync tvm_mma_sync tvm_store_matrix_sync"},
        planned=True,
    ),
    LeftOut(
        "TFLite, Keras and TensorFlow models",
        "Convert the model to ONNX, and use relay.frontend.from_onnx.",
        {
            "tvm.relay.frontend.*": "keras tensorflow* tflite* from_keras from_tensorflow from_tflite",
            "tvm.relay.testing": "tf tflite",
        },
        planned=True,
    ),
]
