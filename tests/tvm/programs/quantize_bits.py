"""The exact results of one dense layer, with other widths and scales, in integers and simulated."""

import numpy as np

import tvm
from tvm import relay

random = np.random.RandomState(2)
x = relay.var("x", shape=(2, 16))
mod = tvm.IRModule.from_expr(relay.nn.dense(x, relay.var("w", shape=(3, 16)), units=3))
params = {"w": random.uniform(-0.7, 0.7, (3, 16)).astype("float32")}
rows = random.uniform(-5, 5, (2, 16)).astype("float32")

for options in (
    {},
    {"global_scale": 2.0, "weight_scale": "max"},
    {"nbit_input": 4, "nbit_weight": 3, "do_simulation": True},
    {"nbit_input": 12, "dtype_input": "int16", "nbit_weight": 10, "dtype_weight": "int16"},
):
    with relay.quantize.qconfig(skip_dense_layer=False, skip_conv_layers=[], **options):
        quantized = relay.quantize.quantize(mod, params)
        config = relay.quantize.current_qconfig()
        kind = relay.quantize.QAnnotateKind.INPUT
        print(relay.quantize.kind2str(kind), int(config.get_nbit_by_kind(kind)), config.get_dtype_by_kind(kind))
    result = relay.create_executor("graph", quantized, tvm.cpu(), "llvm").evaluate()(rows).numpy()
    print(np.round(result.astype("float64"), 3).tolist())
