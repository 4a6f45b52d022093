"""A debug executor's findings, and a module's attributes."""

import contextlib
import io

import numpy as np

import tvm
from tvm import relay
from tvm.contrib.debugger import debug_executor
from tvm.ir.supply import NameSupply

x = relay.var("x", shape=(2, 3))
module = tvm.IRModule.from_expr(relay.exp(x)).with_attr(attr_key="owner", attr_value="lab")
print(module.get_attr("owner"), [str(name) for name in module.global_var_map_], module.same_as(module))
span = tvm.ir.Range.from_min_extent(2, 5, None)
print(int(span.min), int(span.extent), NameSupply("p").fresh_name("a"))

factory = relay.build(module, "llvm")
executor = debug_executor.create(factory.get_graph_json(), factory.get_lib(), tvm.cpu(), dump_root="dump")
with contextlib.redirect_stdout(io.StringIO()):
    executor.run(x=np.arange(6, dtype="float32").reshape(2, 3))
found = executor.debug_datum
print(found.get_graph_node_shapes(), found.get_graph_node_dtypes())
for node in found.get_graph_nodes():
    print(
        node["op"] == "param", node["inputs"], node["shape"], node["attrs"]["T"], found.get_graph_node_output_num(node)
    )
for name, tensor in found.get_output_tensors().items():
    print(name.partition("____")[2], tensor.numpy())
