"""Where classic TVM had its modules, when that is not where our files are. A real file of the name comes first."""

# A module of ours, and the files that TVM spread its names over. Each of those is the module itself.
PARTS = {
    # The top level, runtime, target and the tools.
    "tvm.driver": "build_module",
    "tvm._ffi": "base function registry runtime_ctypes",
    "tvm.auto_scheduler.cost_model": "cost_model xgb_model",
    "tvm.autotvm.graph_tuner": "base_graph_tuner dynamic_programming_tuner pbqp_tuner",
    "tvm.autotvm.measure": "measure measure_methods",
    "tvm.autotvm.tuner": "droplet_tuner ga_tuner index_based_tuner tuner xgboost_tuner",
    "tvm.runtime": "object object_generic packed_func",
    "tvm.target": "detect_target intrin tag target virtual_device x86",
    #
    # tvm.ir and Relay's language.
    "tvm.relay": "module param_dict",
    "tvm.relay.backend": "executor runtime",
    "tvm.relay.frontend": "keras mxnet oneflow onnx pytorch tensorflow tflite",
    #
    # Relay's passes and patterns.
    "tvm.relay.analysis": "analysis count_layers",
    "tvm.relay.transform": "transform",
    #
    # Relay's operators.
    "tvm.relay.op": "algorithm dyn reduce tensor transform",
    "tvm.relay.op.annotation": "annotation",
    "tvm.relay.op.contrib": "register",
    "tvm.relay.op.image": "image",
    "tvm.relay.op.memory": "memory",
    "tvm.relay.op.nn": "nn",
    "tvm.relay.op.random": "kernel",
    "tvm.relay.op.strategy": "generic",
    "tvm.relay.op.vision": "multibox nms rcnn yolo",
    "tvm.relay.qnn.op": "op qnn",
    #
    # topi.
    "tvm.topi": "argwhere broadcast einsum generic_op_impl scan scatter scatter_elements searchsorted sort "
    "sparse_fill_empty_rows sparse_reshape tensor unique",
    "tvm.topi.adreno": """
        conv2d_nchw conv2d_nchw_winograd conv2d_nhwc conv2d_nhwc_winograd conv2d_transpose_nchw depthwise_conv2d_nchw
        depthwise_conv2d_nhwc group_conv2d_nchw injective pooling reduction
    """,
    "tvm.topi.arm_cpu": """
        bitserial_conv2d bitserial_dense conv1d conv2d conv2d_int8 conv2d_transpose dense depthwise_conv2d group_conv2d
        injective pooling reduction
    """,
    "tvm.topi.bifrost": "conv2d dense depthwise_conv2d injective reduction",
    "tvm.topi.cpp": "cuda generic impl nn rocm utils vision vision.yolo x86",
    "tvm.topi.cuda": """
        argwhere batch_matmul batch_matmul_tensorcore conv1d conv1d_transpose_ncw conv2d conv2d_hwcn
        conv2d_hwnc_tensorcore conv2d_int8 conv2d_nhwc_tensorcore conv2d_nhwc_winograd conv2d_transpose conv2d_winograd
        conv3d conv3d_ndhwc_tensorcore conv3d_transpose_ncdhw conv3d_winograd correlation deformable_conv2d dense
        dense_tensorcore depthwise_conv2d group_conv2d_nchw injective multibox nms nn pooling rcnn rcnn.proposal
        reduction scan scatter scatter_elements searchsorted signal softmax sort sparse sparse_reshape ssd ssd.multibox
        transform unique vision
    """,
    "tvm.topi.generic": "conv2d default extern image injective math nn reduction search sort vision",
    "tvm.topi.gpu": "conv2d conv2d_nhwc dense injective reduction",
    "tvm.topi.hexagon": "injective",
    "tvm.topi.hls": "injective nn",
    "tvm.topi.image": "dilation2d grid_sample resize",
    "tvm.topi.intel_graphics": "conv2d depthwise_conv2d injective reduction",
    "tvm.topi.mali": "conv2d dense depthwise_conv2d injective reduction",
    "tvm.topi.nn": """
        batch_matmul batch_norm batch_to_space_nd bitserial_conv2d bitserial_dense bitserial_util bnn conv1d
        conv1d_transpose conv2d conv2d_transpose conv3d conv3d_transpose correlation deformable_conv2d dense
        depth_to_space depthwise_conv2d dilate elemwise fifo_buffer flatten group_norm instance_norm layer_norm
        local_response_norm loss lstm mapping pad rms_norm softmax space_to_batch_nd space_to_depth upsampling
        winograd_util
    """,
    "tvm.topi.random": "kernel",
    "tvm.topi.rocm": "batch_matmul conv2d dense injective reduction",
    "tvm.topi.sparse": "csrmm csrmv dense utils",
    "tvm.topi.testing": """
        adaptive_pool_python attention_python batch_matmul batch_norm batch_to_space_nd conv1d_ncw_python
        conv1d_transpose_ncw_python conv2d_backcward_weight_python conv2d_hwcn_python conv2d_nchw_python
        conv2d_nhwc_python conv2d_transpose_python conv3d_ncdhw_python conv3d_ndhwc_python conv3d_transpose_ncdhw_python
        correlation_nchw_python crop_and_resize_python deformable_conv2d_python dense depth_to_space
        depthwise_conv2d_python dilate_python gather_nd_python gather_python grid_sample_python group_norm_python
        instance_norm_python l2_normalize_python layer_norm_python lrn_python lstm_python matrix_set_diag nll_loss
        one_hot pool_grad_python poolnd_python reorg_python resize_python rms_norm_python roi_align_python
        roi_pool_python searchsorted sequence_mask_python slice_axis_python softmax_python space_to_batch_nd
        space_to_depth strided_slice_python
    """,
    "tvm.topi.vision": "nms rcnn rcnn.proposal rcnn.roi_align rcnn.roi_pool reorg roi_align roi_pool ssd ssd.multibox",
    "tvm.topi.x86": """
        batch_matmul binarize_pack binary_dense bitserial_conv2d bitserial_dense concat conv1d conv2d conv2d_int8
        conv2d_transpose conv3d conv3d_transpose dense depthwise_conv2d group_conv2d injective nn pooling reduction
        roi_align sparse
    """,
    #
    # relay.testing and relay.quantize.
    "tvm.relay.quantize": "kl_divergence quantize",
}

# A name that TVM had in some release, and the module of ours that answers to it.
ALIASES = {
    # The top level, runtime, target and the tools.
    "tvm._ffi.ndarray": "tvm.runtime.ndarray",
    "tvm.api": "tvm",
    "tvm.autotvm.tuner.callback": "tvm.autotvm.callback",
    "tvm.autotvm.tuner.metric": "tvm.autotvm._metric",
    "tvm.autotvm.util": "tvm.autotvm.utils",
    "tvm.build_module": "tvm.driver",
    "tvm.codegen": "tvm.target.codegen",
    "tvm.container": "tvm.runtime.container",
    "tvm.contrib.debugger.debug_runtime": "tvm.contrib.debugger.debug_executor",
    "tvm.contrib.mkldnn": "tvm.contrib.dnnl",
    "tvm.contrib.rpc": "tvm.rpc",
    "tvm.contrib.util": "tvm.contrib.utils",
    "tvm.expr": "tvm.tir.expr",
    "tvm.generic": "tvm.tir.op",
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
    "tvm.relay.annotation": "tvm.relay.op.annotation",
    "tvm.relay.contrib": "tvm.relay.op.contrib",
    "tvm.relay.dyn": "tvm.relay.op",
    "tvm.relay.image": "tvm.relay.op.image",
    "tvm.relay.nn": "tvm.relay.op.nn",
    "tvm.relay.random": "tvm.relay.op.random",
    "tvm.relay.reg": "tvm.relay.op.op",
    "tvm.relay.vision": "tvm.relay.op.vision",
    "tvm.relay.op.reg": "tvm.relay.op.op",
    #
    # topi.
    **{f"tvm.topi.{device}.tensor_intrin": "tvm.topi._intrinsics" for device in ("arm_cpu", "cuda", "x86")},
    "tvm.topi.nn.util": "tvm.topi.nn.utils",
    "tvm.topi.util": "tvm.topi.utils",
    #
    # relay.testing and relay.quantize.
}
