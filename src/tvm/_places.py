"""Where classic TVM had its modules, when that is not where our files are. A real file of the name comes first."""

# A module of ours, and the files that TVM spread its names over. Each of those is the module itself.
PARTS = {
    # The top level, runtime, target and the tools.
    "tvm.driver": "build_module",
    "tvm._ffi": "base function registry runtime_ctypes",
    "tvm.autotvm.measure": "measure measure_methods",
    "tvm.autotvm.tuner": "droplet_tuner ga_tuner index_based_tuner tuner xgboost_tuner",
    "tvm.runtime": "object object_generic packed_func",
    "tvm.target": "detect_target intrin tag target virtual_device x86",
    #
    # tvm.ir and Relay's language.
    "tvm.relay": "module param_dict",
    "tvm.relay.backend": "executor runtime",
    "tvm.relay.frontend": "mxnet oneflow onnx pytorch",
    #
    # Relay's passes and patterns.
    "tvm.relay.analysis": "analysis count_layers",
    "tvm.relay.transform": "transform",
    #
    # Relay's operators.
    #
    # topi.
    #
    # relay.testing and relay.quantize.
    "tvm.relay.quantize": "kl_divergence quantize",
}

# A name that TVM had in some release, and the module of ours that answers to it.
ALIASES = {
    # The top level, runtime, target and the tools.
    "tvm.autotvm.tuner.callback": "tvm.autotvm.callback",
    "tvm.autotvm.tuner.metric": "tvm.autotvm._metric",
    "tvm.autotvm.util": "tvm.autotvm.utils",
    "tvm.build_module": "tvm.driver",
    "tvm.codegen": "tvm.target.codegen",
    "tvm.container": "tvm.runtime.container",
    "tvm.contrib.debugger.debug_runtime": "tvm.contrib.debugger.debug_executor",
    "tvm.contrib.rpc": "tvm.rpc",
    "tvm.contrib.util": "tvm.contrib.utils",
    "tvm.expr": "tvm.tir.expr",
    "tvm.intrin": "tvm.tir.op",
    "tvm.ir_builder": "tvm.tir.ir_builder",
    "tvm.make": "tvm.tir.expr",
    "tvm.module": "tvm.runtime.module",
    "tvm.nd": "tvm.runtime.ndarray",
    "tvm.ndarray": "tvm.runtime.ndarray",
    "tvm.schedule": "tvm.te.schedule",
    "tvm.tag": "tvm.te.operation",
    "tvm.te.tag": "tvm.te.operation",
    "tvm.te.tensor_intrin": "tvm.te.operation",
    "tvm.tir.generic": "tvm.tir.op",
    "tvm.tensor": "tvm.te.tensor",
    #
    # tvm.ir and Relay's language.
    "tvm.ir.container": "tvm.runtime.container",
    "tvm.relay.backend.compile_engine": "tvm.relay.backend.te_compiler",
    "tvm.relay.backend.executor_factory": "tvm._graph.factory",
    "tvm.relay.vm": "tvm.relay.backend.vm",
    #
    # Relay's passes and patterns.
    "tvm.ir.instrument": "tvm.instrument",
    "tvm.ir.transform": "tvm.transform",
    "tvm.relay.analysis.sparse_conv2d": "tvm.relay.data_dep_optimization.bsr_conv2d",
    "tvm.relay.analysis.sparse_dense": "tvm.relay.data_dep_optimization.bsr_dense",
    "tvm.relay.transform.recast": "tvm.relay.transform._recast",
    "tvm.relay.transform.suffixes": "tvm.relay.transform._spans",
    #
    # Relay's operators.
    #
    # topi.
    #
    # relay.testing and relay.quantize.
}
