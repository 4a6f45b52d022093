"""What classic TVM has and we leave out, and why. Touching or importing one of these raises an error made from this."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class LeftOut:
    what: str
    instead: str
    names: dict[str, str]
    """For each module or class of TVM, its members that are left out, with all that they hold. `*` matches any text.
    A key that ends in `.*` means that module and everything beneath it. A name that we do have is not affected.
    A module whose members are just `*` can be imported, as programs often do without using it."""


LEFT_OUT = [
    LeftOut(
        "TVMScript",
        "Write tensor expressions with a schedule, or te.extern with tir.ir_builder.",
        {
            "tvm.*": "script hybrid",
            "tvm.ir.*": "show",
            "tvm.runtime": "ObjectPath ObjectPathPair Scriptable object_path script_printer",
            "tvm.contrib.torch": "OperatorModuleWrapper as_torch",
            "tvm.te.*": "HybridOp",
            "tvm.topi.*": "hybrid_*",
        },
    ),
    LeftOut(
        "TensorIR and its passes",
        "Write tensor expressions with a schedule, or te.extern with tir.ir_builder.",
        {
            "tvm": "arith ir_pass stmt",
            "tvm.autotvm.feature": "*",
            "tvm.autotvm.measure.measure_methods": "gpu_verify_pass vtcm_verify_pass",
            "tvm.target.datatype": "*",
            "tvm.te.*": "create_prim_func extern_primfunc",
            "tvm.te.schedule": "InferBound ScheduleOps SchedulePostProcToPrimFunc VerifyCompactBuffer"
            " CreateAttachPath CreateReadGraph PostDFSOrder ScanFixPoint* ScanGetBody",
            "tvm.relay.backend.te_compiler.*": "CCache* LoweredOutput items jit lower*",
            "tvm.relay.build_module.BuildModule": "get_function_metadata get_irmodule",
            "tvm.target.codegen": "llvm_get_intrinsic_name llvm_lookup_*",
            "tvm.testing.*": "CompareBeforeAfter check_int_constraints_trans_consistency tir",
            "tvm.tir": "*Realize *Region *Stmt* Allocate* Block* BufferLoad *Store CommReducer DataProducer DeclBuffer"
            " Evaluate For* IfThenElse IndexMap Let Prefetch PrimFunc Schedule* Shuffle TensorIntrin While"
            " block_* function stmt_*"
            # The calls that its passes make and read.
            " TVMBackend* *_lowered *_profile_intrinsic *simdgroup* *vscale* address_of assume call_cpacked call_tir"
            " create_barriers get_active_lane_mask isnullptr lookup_param mma_* ptx_* ret tvm_access_ptr"
            " tvm_check_return tvm_stack_* tvm_struct_* tvm_thr* tvm_tuple type_annotation undef vector*",
            "tvm.tir.*": "analysis call_llvm_intrin call_llvm_pure_intrin schedule stmt stmt_functor transform usmp",
            "tvm.topi.*": "*_ir schedule_*_TIR",
            "tvm.topi.arm_cpu.*": "*_sme SMEAttributes compute_conv2d_NHWC_SME_transposed_B pstate_attributes",
        },
    ),
    LeftOut(
        "Relax",
        "Use Relay, or tilewright.compile on an ONNX or PyTorch model.",
        {
            "tvm": "dlight relax",
            "tvm.ir.transform.PassContext": "make_traceable tuning_api_daatabase",
            "tvm.contrib": "msc",
            "tvm.ir.*": "*GlobalInfo VDevice global_info* is_relax_expr struct_info* update_global_info",
            "tvm.relay.*": "struct_info",
            "tvm.runtime": "disco relax_vm",
        },
    ),
    LeftOut(
        "MetaSchedule",
        "Use autotvm, or `tilewright tune`.",
        {
            "tvm": "meta_schedule",
            "tvm.contrib.torch": "GraphExecutorFactoryWrapper optimize_torch",
            "tvm.testing": "local_run rpc_run runner",
        },
    ),
    LeftOut(
        "microTVM",
        "`tilewright export` makes a library that C programs can call.",
        {
            "tvm": "micro ConstantMemoryPools ConstantPoolInfo PoolInfo* WorkspaceMemoryPools WorkspacePoolInfo",
            "tvm.ir": "ConstantMemoryPools ConstantPoolInfo PoolInfo* Workspace*Pool* memory_pools",
            "tvm.rpc.*": "PopenSession minrpc with_minrpc",
            "tvm.runtime": "executor",
            "tvm.target.*": "MICRO_SUPPORTED_MODELS STM32_SUPPORTED_SERIES micro stm32",
            "tvm.testing": "aot usmp",
            "tvm.relay.backend": "aot name_transforms",
            "tvm.relay.*": "AOTExecutorFactoryModule AotExecutor CallType get_devices get_executor_codegen_metadata",
            "tvm.topi.arm_cpu.*": "mprofile qnn qnn_* *_dsp *_dsp_*",
        },
    ),
    LeftOut(
        "algebraic data types",
        "Use tuples, and tensors with Any() for a length.",
        {
            "tvm.ir.*": "Constructor GlobalTypeVar TypeCall TypeData adt",
            "tvm.ir.module.IRModule": "get_constructor get_global_type_var get_type global_type_var_* import_from_std",
            "tvm.relay.analysis.*": "unmatched_cases visit_constructor visit_match",
            "tvm.relay.transform.*": "Defunctionalization visit_constructor visit_match",
            "tvm.relay.testing": "count make_nat_expr make_nat_value nat",
            "tvm.relay": "Clause Constructor Match Pattern* Prelude TypeData adt",
            "tvm.relay.prelude": "*",
            "tvm.relay.*": "ConstructorValue GlobalTypeVar TypeCall",
            "tvm.relay.expr_functor.*": "visit_constructor visit_match",
            "tvm.relay.type_functor.*": "visit_global_type_var visit_type_call visit_type_data",
        },
    ),
    LeftOut(
        "external code generators",
        "Tilewright compiles the whole model itself; a target's -libs= calls vendors' libraries.",
        {
            "tvm.contrib": "cutlass mrvl target",
            "tvm.contrib.coreml_runtime": "*",
            "tvm.contrib.cublaslt": "*",
            "tvm.contrib.nnpack": "Convolution* convolution_* fully_connected_inference",
            "tvm.contrib.tflite_runtime": "*",
            "tvm.runtime.*": "load_static_library",
            "tvm.relay.analysis.*": "AnnotatedRegionSet annotated_regions get_calibration_data operations_distribution",
            "tvm.relay.transform.*": "AnnotateTarget CollagePartition *Compiler* PartitionGraph",
            "tvm.relay": "collage",
            "tvm.relay.backend": "contrib",
            "tvm.relay.testing": "byoc",
            "tvm.relay.op.*": "compiler_begin compiler_end register_external_compiler",
            "tvm.relay.op.contrib": "*",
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
            **{f"tvm.contrib.{name}": "*" for name in ("emcc", "hexagon", "mps", "sdaccel", "tvmjs", "xcode")},
            "tvm.rpc": "server_ios_launcher",
            "tvm.rpc.proxy": "MIME_MAP RequestHandler WebSocketHandler websocket_proxy_server",
            "tvm.tir.*": "tvm_bmma_sync",
            "tvm.topi.hexagon": "*",
            "tvm.relay.op.strategy": "hexagon hls *_hexagon *_hls",
        },
    ),
    LeftOut(
        "the internals of TVM's compiler",
        "Tilewright's own compiler does that work: see docs/architecture.md.",
        {
            # The top level, runtime, target and the tools. First, the bridge to C++ and its own tests.
            "tvm": "register_extension register_object tvm_wrap_excepthook",
            "tvm._ffi.libinfo": "*",
            "tvm.runtime.container": "ObjectTypes getitem_helper",
            "tvm.runtime.ndarray": "numpyasarray",
            "tvm.runtime.packed_func.PackedFunc": "is_global",
            "tvm.runtime.profiling": "DeviceWrapper MetricCollector profile_function",
            "tvm.runtime.support": "*",
            "tvm.testing": "ErrorTest FrontendTestModule after_initializer call_*_ffi echo identity_cpp initializer nop"
            " object_use_count popen_pool register_ffi run_check_signal test_*_callback timeout_job *_summation",
            "tvm.testing.*": "auto_scheduler fetch_model_from_url",
            "tvm.testing.plugin": "HAVE_XDIST pytest_addoption pytest_sessionfinish",
            # Steps of its lowering, and of its own way to CUDA, ROCm and LLVM.
            "tvm.contrib.cudnn": "conv_*_find_algo",
            "tvm.contrib.nvcc": "callback_libdevice_path find_libdevice_path",
            "tvm.contrib.rocm": "callback_rocm_bitcode_path callback_rocm_link get_rocm_arch",
            "tvm.contrib.stackvm": "*",
            "tvm.target": "compilation_config make_compilation_config",
            "tvm.target.codegen": "llvm_get_cpu_archlist llvm_get_targets",
            "tvm.target.detect_target": "SUPPORT_DEVICE",
            "tvm.te.schedule": "Singleton",
            "tvm.te.schedule.Schedule": "keep_schedule_record primitive_record schedule_record",
            "tvm.te.tensor.ScanOp": "spatial_axis_",
            # How it infers types, reports their errors and reads its old JSON. Its containers are Python's here.
            "tvm.ir": "TypeRelation diagnostics json_compact type_relation",
            "tvm.ir.container.*": "handle legacy_repr same_as",
            "tvm.ir.expr.*": "virtual_device_",
            "tvm.ir.op.Op": "op_type",
            # The insides of its tuners and servers, and the logs of its built-in templates.
            "tvm.autotvm.*": "ApplyFixedConfig Executor apply_fixed_config executor",
            "tvm.autotvm.measure.measure_methods": "run_through_rpc set_cuda_target_arch",
            "tvm.autotvm": "testing",
            "tvm.autotvm.graph_tuner.*": """
                INVALID_LAYOUT_TIME MAX_OUTPUT_NODES OPT_OUT_OP dynamic_programming_stage get_infer_layout
                layout_transform utils
            """,
            "tvm.auto_scheduler.*": """
                PythonBasedModel feature get_shape_from_rewritten_layout
                register_task_input_check_func remove_index_check rewrite_compute_body rewrite_tensor_shape
            """,
            "tvm.auto_scheduler.loop_state.State": """
                bind cache_* compute_* follow_* fuse parallel pragma reorder rfactor split stage* storage_align
                transform_steps unroll vectorize
            """,
            "tvm.driver.tvmc": """
                arguments composite_target config_options fmtopt pass_config pass_list project registry tracker
                workspace_pools
            """,
            "tvm.driver.tvmc.*": "*_args *_parser *_PARSER drive_*",
            "tvm.driver.tvmc.autotuner": "*_get_tuning_tasks gen_task_list schedule_tasks tune_tasks",
            "tvm.driver.tvmc.compiler": "*_dumps build dump_operation_offloads",
            "tvm.driver.tvmc.frontends": "*Frontend ALL_FRONTENDS get_frontend_by_name guess_frontend lazy_import",
            "tvm.driver.tvmc.target": "INTERNAL_* is_inline_json parse_target tokenize_target validate_targets",
            "tvm.driver.tvmc.transform": "MixedPrecision apply_graph_transforms generate_mixed_precision_rule",
            "tvm.topi.sparse.utils": "convert_model_dense_to_sparse random_sparse_* sparse_*_func sparse_sketch_rules",
            "tvm.autotvm.task.topi_integration.TaskExtractEnv": "registered",
            "tvm.autotvm.tophub": "*_DEFAULT_LOC PACKAGE_VERSION REFERENCE_LOG_CACHE check_backend download_package",
            "tvm.autotvm.tuner": "model_based_tuner sa_model_optimizer xgboost_cost_model",
            "tvm.autotvm.tuner.droplet_tuner.DropletTuner": "next_pos num_to_bin p_value search_space speculation",
            "tvm.contrib.pickle_memoize": "Cache",
            "tvm.contrib.popen_pool": "kill_child_processes",
            "tvm.contrib.utils": "DirectoryCreatedPastAtExit",
            "tvm.rpc": "testing tornado_util",
            "tvm.rpc.proxy": "ForwardHandler PopenProxyServerState ProxyServerHandler TCPHandler",
            "tvm.rpc.server": "PopenRPCServerState",
            "tvm.rpc.tracker": "PopenTrackerServerState *Scheduler TCPEventHandler TrackerServerHandler",
            #
            # tvm.ir and Relay's language.
            "tvm.relay": "copy_shape_func debug memory_plan",
            "tvm.relay.*": "TypeRelation virtual_device_ visit_type_relation",
            "tvm.relay.backend": "graph_executor_codegen",
            "tvm.relay.backend.interpreter": "RefValue",
            "tvm.relay.backend.te_compiler.*": "*_implementation*",
            "tvm.relay.expr": "StaticMemoryPlan StorageInfo TempExpr",
            "tvm.relay.scope_builder": "WithScope",
            # The parts that its importers are made of: all but their from_ functions.
            "tvm.relay.frontend": "mxnet_qnn_op_utils nnvm_common pytorch_utils qnn_torch quantize_conv_bias_*"
            " tensorflow2 tensorflow2_ops tensorflow_ops tflite_flexbuffer",
            "tvm.relay.frontend.keras": "keras_op_to_relay",
            "tvm.relay.testing.tflite": "*",
            "tvm.relay.testing.tf": "convert_to_list do_tf_sample get_workload* pick_from_weight vmobj_to_list",
            **{
                f"tvm.relay.frontend.{importer}": "[!f]* f[!r]*"
                for importer in ("oneflow", "onnx", "pytorch", "tensorflow", "tflite")
            },
            #
            # Relay's passes and patterns.
            "tvm.ir.transform.PassContext": "diag_ctx",
            "tvm.relay.dataflow_pattern": "ffi register_df_node",
            "tvm.relay.transform.*": "PlanDevices memory_plan",
            #
            # Relay's operators.
            "tvm.relay.op.*": """
                alloc_storage alloc_tensor call_lowered copy_shape_func debug function_on_device vm
                *_gemm_without_* *3d_winograd_without_* contrib_conv2d_gemm_weight_transform
                contrib_conv2d_winograd_nnpack_weight_transform
            """,
            "tvm.relay.op.strategy": "*",
            "tvm.relay.qnn": "strategy",
            "tvm.relay.qnn.op": "canonicalizations layout_conversions legalizations",
            #
            # topi: the hooks of TVM's passes, the steps of its schedules, and the loops and layouts within its kernels.
            "tvm.topi.*": """
                *_alter_layout *_alter_op *_infer_layout *_legalize *_preprocess Workload Workload3D
                binary_search bilinear_sample_* compute_*_without_*transform conv*_without_weight_transform
                conv2d_gemm_weight_transform conv2d_winograd_nnpack_weight_transform fuse_and_bind tile_and_bind
                tile_and_bind3d is_int8_hw_support schedule_bgemm_* schedule_conv2d_gemm_interleaved
                schedule_conv2d_gemm_native schedule_conv2d_spatial_pack_* schedule_conv_NCHWc_cpu_* schedule_direct_*
                schedule_gemm schedule_unrollable_gemm schedule_reduce_impl schedule_transpose_from_existing
                schedule_winograd_* schedule_*_cuda schedule_*_KCRSk schedule_*_HWOI schedule_conv2d_NHWC
                schedule_conv2d_nhwc_direct schedule_conv2d_transpose_NCHWc schedule_conv2d_winograd
                schedule_conv2d_winograd_impl schedule_qnn_*
            """,
            "tvm.topi.adreno.*": """
                *_comp add_pad bind_data_copy conv2d_winograd_common expand_spatial_dimensions get_* infer_tile_size
                pack_* split_to_chunks utils
            """,
            "tvm.topi.arm_cpu.*": """
                arm_utils compute_conv2d_NHWC conv2d_gemm gemm_*_int32 select_word
                conv2d_spatial_pack* dense_gemm* dot_* get_tiling_* matmul pad_dim_to_multiple smlal_*
            """,
            "tvm.topi.bifrost.*": "*gemm* interleave_transpose transforms transpose_interleave",
            "tvm.topi.cpp": "*",
            "tvm.topi.cuda.*": """
                *_cuda *_direct *_rule argwhere_common atomic_add block_size conv2d_backward_weight_cudnn
                data_weight_transform gen_* get_reduction_from_exclusive_scan *sparse_dense_padded
                pad_sparse_matrix scan_thrust sparse_dense_tir thread_work transform_loc_pre unpack_HWNCnc_to_hwnc
            """,
            "tvm.topi.generic.*": "conv2d_alter_int8_common fallback_*",
            "tvm.topi.image.*": "can_convert_multiply_to_intdiv get_*",
            "tvm.topi.nn.*": "layout_transform try_get_*",
            "tvm.topi.random.*": "threefry_test_wrapping",
            "tvm.topi.testing.*": """
                adaptive_pool_channel_* dilate_np get_index get_inx get_slice pad_tensor resize3d_* roi_align_common
            """,
            "tvm.topi.vision.*": "collect_* nms_util reg_bbox reg_iou run_all_class_nms",
            "tvm.topi.x86.*": """
                *_blas_common *_int8_compute *_schedule acc_* check_int8_applicable conv2d_avx_* dot_*
                spconv2d_*
            """,
            #
            # relay.testing and relay.quantize.
            "tvm.relay.testing.*": "PROLOGUE PythonConverter",
        },
    ),
]
