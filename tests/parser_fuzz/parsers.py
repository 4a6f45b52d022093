"""The parsers of files and of target strings.

To add one, write a function of a scratch folder that gives two others: one makes an input's bytes from a
`random.Random`, and one reads such bytes. None may run code from its input, or reach outside the folder.
"""

import json
import re
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import onnx

import tilewright as tw
import tvm
from flow_cases import EVERY_INSTRUCTION
from nets import Net
from parser_fuzz import mutate
from tilewright.frontends.mxnet import import_checkpoint
from tilewright.frontends.mxnet.reader import read_params
from tilewright.frontends.onnx import import_onnx
from tilewright.frontends.onnx.reader import read_model
from tilewright.frontends.tflite import import_tflite
from tilewright.runtime import saved
from tilewright.target import parse_target
from tilewright.tuning import log
from tilewright.tuning.history import History
from tvm import relay, te
from tvm._graph.description import read_description
from tvm._graph.link import link
from tvm.runtime import archive

TESTS = Path(__file__).parents[1]
MXNET = TESTS / "frontends" / "fixtures" / "mxnet"
KEPT = TESTS / "formats"


def _records(content):
    """A function that changes what `records.encode` wrote."""
    end = 8 + int.from_bytes(content[:8], "little")
    document = json.loads(content[8:end])

    def make(rng):
        text = mutate.of_json(rng, document)
        return struct.pack("<Q", len(text)) + text + content[end:]

    return make


def _writing(path, read):
    def parse(content):
        path.write_bytes(content)
        read(path)

    return parse


def _library():
    a = te.placeholder((te.var("n"),), name="a")
    b = te.compute(a.shape, lambda i: a[i] * 2)
    return tvm.build(te.create_schedule(b.op), [a, b], "llvm", name="double")


def _saved(model, path):
    """A function that changes the model's saved file, and mends its checksum."""
    tw.compile(model, threads=1).save(path)
    valid = path.read_bytes()
    lengths = struct.unpack_from("<QQ", valid, 16)
    make_records, constants = _records(valid[32 : 32 + lengths[0]]), valid[len(valid) - lengths[1] :]

    def make(rng):
        description = make_records(rng)
        start = valid[:16] + struct.pack("<QQ", len(description), len(constants)) + description
        content = start + bytes(-len(start) % 4096) + constants
        content = mutate.of_bytes(rng, valid) if rng.random() < 0.1 else content
        return content[:12] + struct.pack("<I", zlib.crc32(content[16:])) + content[16:]

    return make


def saved_model(folder):
    net = Net()
    rows = net.Gather(net.random(9, 4), net.input("n", dtype="int64"))
    models = net.model(net.Concat(net.Softmax(rows), rows, axis=0)), EVERY_INSTRUCTION
    makers = [_saved(model, folder / "valid.tw") for model in models]

    def read(path):
        model = tw.Model(saved.load_plan(path), 1)  # which loads no code until it runs
        return repr(model), model.inputs, model.outputs, model._plan.libraries

    return lambda rng: rng.choice(makers)(rng), _writing(folder / "model.tw", read)


def saved_module(folder):
    _library().save(folder / "valid.o")
    valid = (folder / "valid.o").read_bytes()
    valid = valid[valid.index(archive.MAGIC) :]
    make_records = _records(valid[32 : 32 + struct.unpack_from("<Q", valid, 24)[0]])

    def make(rng):
        body = make_records(rng)
        content = valid[:20] + struct.pack("<IQ", zlib.crc32(body), len(body)) + body
        return mutate.of_bytes(rng, content) if rng.random() < 0.1 else content

    return make, _writing(folder / "module.o", lambda path: repr(tvm.runtime.load_module(path)))


def vm_executable(folder):
    x = relay.var("x", shape=(relay.Any(), 4))
    executable = relay.vm.compile(relay.Function([x], relay.Tuple([relay.argwhere(x * relay.const([1.0] * 4))])))
    executable.get_late_bound_consts(1)
    valid, lib = executable.save()
    make_records = _records(bytes(valid[16:]))

    def make(rng):
        body = make_records(rng)
        content = bytes(valid[:12]) + struct.pack("<I", zlib.crc32(body)) + body
        return mutate.of_bytes(rng, content) if rng.random() < 0.1 else content

    def parse(content):
        loaded = tvm.runtime.vm.Executable.load_exec(content, lib)
        return loaded.bytecode, loaded.stats

    return make, parse


def params(folder):
    arrays = {"w": np.ones((2, 3), "float32"), "é": np.array(True), "": np.zeros((0, 4), "int64")}
    valid = tvm.runtime.save_param_dict(arrays)
    return lambda rng: mutate.of_bytes(rng, valid), tvm.runtime.load_param_dict


def graph_json(folder):
    def call(function, source):
        attrs = {"func_name": function, "num_inputs": "1", "num_outputs": "1", "flatten_data": "1"}
        return {"op": "tvm_op", "name": function, "inputs": [[source, 0, 0]], "attrs": attrs}

    tables = {"dltype": "float32", "shape": [1, 1, 2, 3, 4], "device_index": 1, "storage_scope": "global"}
    tables = {key: ["list", [item] * 4] for key, item in tables.items()} | {"storage_id": ["list", [0, 1, 1, 2]]}
    nodes = [{"op": "null", "name": "x", "inputs": []}, call("double", 0), call("__nop", 1), call("__copy", 2)]
    valid = {"nodes": nodes, "arg_nodes": [0], "heads": [[3, 0, 0]], "node_row_ptr": [0, 1, 2, 3, 4], "attrs": tables}
    valid, library = json.loads(json.dumps(valid)), _library()
    return lambda rng: mutate.of_json(rng, valid), lambda text: link(read_description(text), library, [tvm.cpu()], 1)


def mxnet_symbol(folder):
    shutil.copy(MXNET / "classifier-0000.params", folder)
    valid = json.loads((MXNET / "classifier-symbol.json").read_text())
    return lambda rng: mutate.of_json(rng, valid), _writing(folder / "classifier-symbol.json", import_checkpoint)


def mxnet_params(folder):
    valid = (MXNET / "operators-0000.params").read_bytes()
    read = _writing(folder / "net.params", lambda path: [array.load() for array in read_params(path).values()])
    return lambda rng: mutate.of_bytes(rng, valid), read


def tuning_log(folder):
    valid = [json.loads(line) for path in sorted(KEPT.glob("*.log")) for line in path.read_text().splitlines()]

    def make(rng):
        return mutate.of_json(rng, rng.choice(valid)) + b"\n" + json.dumps(rng.choice(valid)).encode()

    def read(path):
        return list(map(log.encode, History(log.read(path)).records()))

    return make, _writing(folder / "trials.log", read)


def target(folder):
    """No device is opened."""
    texts = [
        "llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a72 -mattr=+neon,-dotprod -num-cores 4 -system-lib",
        "cpu -mcpu=x86-64-v3 -libs=cblas -keys=cpu,arm_cpu",
        "cuda -arch=sm_90a -max_num_threads=512 --host='llvm -mcpu=native'",
        "rocm -mcpu=gfx942",
        "opencl -device=adreno -texture_spatial_limit=8192 -max_function_args=9",
        "vulkan -supports_float16=1 -max_shared_memory_per_block=4096 -from_device=0",
        "nvidia/nvidia-h100",
    ]
    documents = [
        {"kind": "cuda", "arch": "sm_80", "keys": ["cuda"], "host": {"kind": "llvm", "mattr": ["+avx2"]}},
        {"tag": "raspberry-pi/4b-aarch64", "num-cores": 2, "link-params": True},
    ]
    words = (*mutate.WORDS, *(f" {word} " for text in texts for word in text.split()), " -host=llvm", "=", ",")

    def make(rng):
        if rng.random() < 0.4:
            return mutate.of_json(rng, rng.choice(documents))
        text = rng.choice(texts)
        for _ in mutate.times(rng):
            text = mutate.of_text(rng, text, words)
        return text.encode()

    return make, lambda content: str(parse_target(content.decode(errors="surrogateescape")))


def relay_text(folder):
    """Ours, and TVM's with its own metadata."""
    texts = [(KEPT / "relay-0.19.txt").read_text()]
    texts.append(relay.parse(texts[0]).astext())
    programs = [text.partition("#[metadata]") for text in texts]
    words = (
        *mutate.WORDS,
        *dict.fromkeys(re.findall(r"[%@]?[\w.]+|\S", programs[0][0])),
        "/*",
        "(1," * 300,
        "1+" * 3000,
    )

    def make(rng):
        program, marker, metadata = rng.choice(programs)
        if rng.random() < 0.25:
            return (program + marker).encode() + mutate.of_json(rng, json.loads(metadata))
        tokens = re.findall(r"[%@]?[\w.]+|\s+|.", program)
        for _ in mutate.times(rng):
            tokens[rng.randrange(len(tokens))] = rng.choice(words)
        program = mutate.of_text(rng, program, words) if rng.random() < 0.1 else "".join(tokens)
        return (program + marker + metadata).encode()

    return make, lambda content: relay.parse(content.decode(errors="surrogateescape")).astext()


def relay_json(folder):
    valid = json.loads((KEPT / "relay-1.json").read_text())
    return lambda rng: mutate.of_json(rng, valid), lambda content: str(tvm.ir.load_json(content))


def _onnx(folder):
    """With weights in the file, in a field of numbers, large enough to stay on disk, and in another file."""
    net = Net()
    image = net.Conv(net.input("n", 2, 6, 6), net.random(4, 2, 3, 3), net.random(4), pads=[1, 1, 1, 1], strides=[2, 2])
    flat = net.Reshape(net.MaxPool(image, kernel_shape=[1, 1]), [0, -1])
    valid = net.model(net.Softmax(net.Gemm(flat, net.random(36, 30), net.random(30), alpha=0.5), axis=1))
    weight, bias = valid.graph.initializer[:2]
    bias.CopyFrom(onnx.helper.make_tensor(bias.name, bias.data_type, [4], [1, 2, 3, 4]))
    (folder / "weights.bin").write_bytes(bytes(8) + weight.raw_data)
    onnx.external_data_helper.set_external_data(weight, "weights.bin", 8, len(weight.raw_data))
    weight.ClearField("raw_data")
    return lambda rng: mutate.of_message(rng, valid)


def onnx_file(folder):
    def read(path):
        return [weight.load() for weight in read_model(path).initializers().values()]

    return _onnx(folder), _writing(folder / "model.onnx", read)


def onnx_graph(folder):
    return _onnx(folder), _writing(folder / "model.onnx", import_onnx)


def tflite(folder):
    valid = (MXNET.parent / "tflite" / "sample.tflite").read_bytes()

    def make(rng):
        """Mostly in place, since a byte more or less breaks every offset."""
        content = bytearray(valid)
        for _ in mutate.times(rng):
            at, number = rng.randrange(len(content) // 4) * 4, rng.choice((*mutate.INTEGERS, rng.randrange(170)))
            content[at : at + 4] = (number % 2**32).to_bytes(4, "little")
        return mutate.of_bytes(rng, valid) if rng.random() < 0.3 else bytes(content)

    def read(path):
        return [x.load() for x in import_tflite(path).users if x.load and np.prod(x.shape, dtype=float) < 1e6]

    return make, _writing(folder / "model.tflite", read)


PARSERS = (saved_model, saved_module, params, graph_json, mxnet_symbol, mxnet_params, tuning_log, target)
PARSERS += (onnx_file, onnx_graph, tflite, relay_text, relay_json, vm_executable)
