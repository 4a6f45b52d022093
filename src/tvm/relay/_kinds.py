"""What classic passes know an operator by, besides its name: how it fuses, and the class of its attributes."""

from __future__ import annotations

from tvm.relay.expr import Attrs


class Integer(int):
    """An attribute that TVM holds as a constant expression. Programs read it with `int()` or with `.value`."""

    dtype = "int32"

    @property
    def value(self) -> int:
        return int(self)


class Real(float):
    dtype = "float32"

    @property
    def value(self) -> float:
        return float(self)


class Array(tuple[object, ...]):
    """An attribute that is a list, and prints as one."""

    __slots__ = ()

    def __repr__(self) -> str:
        return repr(list(self))


def boxed(value: object) -> object:
    """An attribute as passes read it."""
    if isinstance(value, tuple):
        return Array(map(boxed, value))
    return Integer(value) if type(value) is int else Real(value) if type(value) is float else value


def unboxed(value: object) -> object:
    if isinstance(value, list | Array) or type(value) is tuple:
        return tuple(map(unboxed, value))  # type: ignore[arg-type]
    return value.value if isinstance(value, Integer | Real) else value


class OpPattern:
    """How an operator fuses with its neighbours."""

    ELEMWISE = 0
    BROADCAST = 1
    INJECTIVE = 2
    COMM_REDUCE = 3
    OUT_ELEMWISE_FUSABLE = 4
    TUPLE = 7
    OPAQUE = 8


_BY_PATTERN = {
    OpPattern.ELEMWISE: """
        abs acos acosh asin asinh atan atanh bitwise_not cast cast_like ceil clip copy cos cosh erf exp fast_erf
        fast_exp fast_tanh fixed_point_multiply floor full full_like isfinite isinf isnan log log10 log2 logical_not
        negative nn.leaky_relu nn.relu ones ones_like qnn.dequantize qnn.quantize qnn.requantize
        qnn.simulated_dequantize qnn.simulated_quantize qnn.tanh reinterpret round rsqrt sigmoid sign sin sinh sqrt tan
        tanh trilu trunc zeros zeros_like
    """,
    OpPattern.BROADCAST: """
        add bitwise_and bitwise_or bitwise_xor broadcast_to broadcast_to_like divide equal expand_dims
        fixed_point_multiply_per_axis floor_divide floor_mod greater greater_equal left_shift less less_equal
        logical_and logical_or logical_xor maximum minimum mod multiply nn.bias_add nn.prelu not_equal power qnn.add
        qnn.mul qnn.subtract repeat right_shift subtract tile trunc_divide trunc_mod where
    """,
    OpPattern.INJECTIVE: """
        adv_index concatenate contrib_reverse_reshape einsum gather gather_nd image.affine_grid image.crop_and_resize
        image.grid_sample image.resize1d image.resize2d image.resize3d invert_permutation layout_transform
        matrix_set_diag meshgrid ndarray_size nn.batch_flatten nn.batch_to_space_nd nn.bitpack nn.depth_to_space
        nn.dilate nn.mirror_pad nn.pad nn.space_to_batch_nd nn.space_to_depth nn.upsampling nn.upsampling3d
        qnn.concatenate reshape reshape_like reverse reverse_sequence sequence_mask slice_like sparse_reshape split
        squeeze stack strided_set strided_slice take transpose unravel_index vision.yolo_reorg
    """,
    OpPattern.COMM_REDUCE: """
        all any argmax argmin collapse_sum_like collapse_sum_to max mean min prod sum variance
    """,
    OpPattern.OUT_ELEMWISE_FUSABLE: """
        image.dilation2d nn.adaptive_avg_pool1d nn.adaptive_avg_pool2d nn.adaptive_avg_pool3d nn.adaptive_max_pool1d
        nn.adaptive_max_pool2d nn.adaptive_max_pool3d nn.avg_pool1d nn.avg_pool2d nn.avg_pool2d_grad nn.avg_pool3d
        nn.batch_matmul nn.batch_norm nn.bitserial_conv2d nn.bitserial_dense nn.contrib_conv2d_NCHWc
        nn.contrib_conv2d_gemm_weight_transform nn.contrib_conv2d_gemm_without_weight_transform
        nn.contrib_conv2d_winograd_weight_transform nn.contrib_conv2d_winograd_without_weight_transform
        nn.contrib_conv3d_winograd_weight_transform nn.contrib_conv3d_winograd_without_weight_transform
        nn.contrib_dense_pack nn.contrib_depthwise_conv2d_NCHWc nn.conv1d nn.conv1d_transpose nn.conv2d
        nn.conv2d_backward_weight nn.conv2d_transpose nn.conv3d nn.conv3d_transpose nn.correlation nn.deformable_conv2d
        nn.dense nn.fast_softmax nn.global_avg_pool2d nn.global_max_pool2d nn.log_softmax nn.matmul nn.max_pool1d
        nn.max_pool2d nn.max_pool2d_grad nn.max_pool3d nn.nll_loss nn.softmax nn.sparse_conv2d nn.sparse_dense
        nn.sparse_transpose one_hot qnn.avg_pool2d qnn.batch_matmul qnn.contrib_dense_pack qnn.conv2d qnn.dense
        vision.roi_align vision.roi_pool
    """,
    None: """
        annotation.with_funcid nn.group_norm nn.instance_norm nn.l2_normalize nn.layer_norm qnn.abs qnn.conv2d_transpose
        qnn.erf qnn.exp qnn.hardswish qnn.leaky_relu qnn.log qnn.rsqrt qnn.sigmoid qnn.softmax qnn.sqrt
    """,
}
_PATTERNS = {name: pattern for pattern, names in _BY_PATTERN.items() for name in names.split()}

_CLASS_NAMES = """
    AdaptivePool1D AdaptivePool2D AdaptivePool3D AffineGrid AllClassNonMaximumSuppression Arange ArgReduce Argsort
    AutoSchedulerLayoutTransform AvgPool1D AvgPool2D AvgPool3D BatchMatmul BatchNorm BatchToSpaceND BiasAdd BinaryConv2D
    BinaryDense BitPack Broadcast Cast CastHint Clip Compiler Concatenate Conv1D Conv1DTranspose Conv2D Conv2DTranspose
    Conv2DWinograd Conv2DWinogradNNPACKWeightTransform Conv3D Conv3DTranspose Conv3DWinograd ConvGemmWeightTransform
    ConvWinogradWeightTransform Correlation CropAndResize Debug DeformableConv2D Dense DensePack Dequantize DeviceCopy
    Dilate Dilation2D Dropout DynExpandDims Einsum ExpandDims FIFOBuffer FixedPointMultiply FixedPointMultiplyPerAxis
    Gather GatherND GetValidCounts GlobalPool2D GridSample GroupNorm InitOp InstanceNorm L2Normalize LRN LayerNorm
    LayoutTransform LeakyRelu Matmul MatrixSetDiag MaxPool1D MaxPool2D MaxPool3D Meshgrid MetaScheduleLayoutTransform
    MirrorPad MultiBoxPrior MultiBoxTransformLoc Multinomial NLLLoss NdarraySize NonMaximumSuppression Normal OnDevice
    OneHot PRelu Pad Proposal Quantize ROIAlign ROIPool Reduce Repeat Requantize Reshape ReshapeLike Resize1D Resize2D
    Resize3D Reverse ReverseSequence Scanop ScatterElements ScatterND SearchSorted SequenceMask ShapeFunc ShapeOf
    SimulatedQuantize SliceLike SlidingWindow Softmax SpaceToBatchND SparseConv2D SparseDense SparseToDense
    SparseTranspose Split Squeeze Stack Stft StridedSlice SubPixel Take ThreefryGenerate Tile Topk Transpose Trilu
    TupleGetItem Uniform Unique UpSampling UpSampling3D Variance WithFuncId YoloReorg
"""
ATTRS_CLASSES: dict[str, type[Attrs]] = {
    name: type(name, (Attrs,), {"__module__": "tvm.relay.op.op_attrs"})
    for name in (f"{stem}Attrs" for stem in _CLASS_NAMES.split())
}
_NAMED_OTHERWISE = {
    "AdaptivePool1D": "nn.adaptive_avg_pool1d nn.adaptive_max_pool1d",
    "AdaptivePool2D": "nn.adaptive_avg_pool2d nn.adaptive_max_pool2d",
    "AdaptivePool3D": "nn.adaptive_avg_pool3d nn.adaptive_max_pool3d",
    "AllClassNonMaximumSuppression": "vision.all_class_non_max_suppression",
    "ArgReduce": "argmax argmin",
    "Argsort": "sort",
    "AvgPool2D": "nn.avg_pool2d_grad",
    "BinaryConv2D": "nn.bitserial_conv2d",
    "BinaryDense": "nn.bitserial_dense",
    "Broadcast": "qnn.add qnn.mul qnn.subtract",
    "Cast": "reinterpret",
    "Compiler": "annotation.compiler_begin annotation.compiler_end",
    "Conv2D": "nn.contrib_conv2d_NCHWc nn.contrib_conv2d_gemm_without_weight_transform "
    "nn.contrib_depthwise_conv2d_NCHWc nn.conv2d_backward_weight",
    "Conv2DWinograd": "nn.contrib_conv2d_winograd_without_weight_transform",
    "Conv2DWinogradNNPACKWeightTransform": "nn.contrib_conv2d_winograd_nnpack_weight_transform",
    "Conv3DWinograd": "nn.contrib_conv3d_winograd_without_weight_transform",
    "ConvGemmWeightTransform": "nn.contrib_conv2d_gemm_weight_transform",
    "ConvWinogradWeightTransform": "nn.contrib_conv2d_winograd_weight_transform "
    "nn.contrib_conv3d_winograd_weight_transform",
    "DensePack": "nn.contrib_dense_pack qnn.contrib_dense_pack",
    "Dequantize": "qnn.simulated_dequantize",
    "GlobalPool2D": "nn.global_avg_pool2d nn.global_max_pool2d",
    "InitOp": "broadcast_to collapse_sum_to full ones zeros",
    "MaxPool2D": "nn.max_pool2d_grad",
    "NonMaximumSuppression": "vision.non_max_suppression",
    "Reduce": "all any max mean min prod sum",
    "Reshape": "contrib_reverse_reshape",
    "Scanop": "cumprod cumsum",
    "Softmax": "nn.fast_softmax nn.log_softmax",
    "SubPixel": "nn.depth_to_space nn.space_to_depth",
}
_STEMS = {stem.lower(): stem for stem in _CLASS_NAMES.split()}
_STEMS |= {name: stem for stem, names in _NAMED_OTHERWISE.items() for name in names.split()}


def pattern_of(name: str) -> int | None:
    """None for those that TVM expands into others before it fuses."""
    return _PATTERNS.get(name.removeprefix("dyn."), OpPattern.OPAQUE)


def attrs_class(name: str) -> type[Attrs]:
    """Most are named after their operator, as Conv2DAttrs is after nn.conv2d."""
    name = name.removeprefix("dyn.")
    stem = _STEMS.get(name) or _STEMS.get(name.rpartition(".")[2].replace("_", ""))
    return ATTRS_CLASSES[f"{stem}Attrs"] if stem else Attrs
