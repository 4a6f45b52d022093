"""For each class of attributes in TVM: its fields in the order in which they are printed, and their defaults.

Text leaves out a field that has this default, which is not always the default of the operator's Python function.
"""

from __future__ import annotations

import ast
import functools
import re

REQUIRED = object()

_TABLE = """
AdaptivePool1D: output_size=[] layout="NCW" out_layout=""
AdaptivePool2D: output_size=[] layout="NCHW" out_layout=""
AdaptivePool3D: output_size=[] layout="NCDHW" out_layout=""
AffineGrid: target_shape
AllClassNonMaximumSuppression: output_format="onnx"
Arange: start stop step dtype
ArgReduce: axis=None keepdims=False select_last_index=False exclude=False
Argsort: axis=-1 is_ascend=True dtype=""
AutoSchedulerLayoutTransform: src_layout dst_layout
AvgPool1D: pool_size strides=[1] dilation=[1] padding=[0] layout="NCW" out_layout="" ceil_mode=False
    count_include_pad=False
AvgPool2D: pool_size strides=[1,1] dilation=[1,1] padding=[0,0] layout="NCHW" out_layout="" ceil_mode=False
    count_include_pad=False
AvgPool3D: pool_size strides=[1,1,1] dilation=[1,1,1] padding=[0,0,0] layout="NCDHW" out_layout="" ceil_mode=False
    count_include_pad=False
BatchMatmul: out_dtype="" transpose_a=False transpose_b=False
BatchNorm: axis=1 epsilon=1e-05 center=True scale=True
BatchToSpaceND: block_shape=[1,1] crops
BiasAdd: axis=1
BinaryConv2D: strides=[1,1] padding=[0,0] kernel_size=[3,3] channels=None activation_bits=1 weight_bits=1
    data_layout="NCHW" kernel_layout="OIHW" pack_dtype="" out_dtype="" unipolar=True
BinaryDense: units data_bits=1 weight_bits=1 pack_dtype="" out_dtype="" unipolar=True
BitPack: bits=1 pack_axis=1 bit_axis=-1 pack_type="" name="BitPack"
Broadcast: lhs_axis=-1 rhs_axis=-1
Cast: dtype
CastHint: dtype
Clip: a_min a_max
Compiler: compiler
Concatenate: axis=0
Conv1D: strides=[1] padding=[0,0] dilation=[1] groups=1 channels=None kernel_size=None data_layout="NCW"
    kernel_layout="OIW" out_layout="" out_dtype=""
Conv1DTranspose: channels=None kernel_size=None strides=[1] output_padding=[0] padding=[0] dilation=[1] groups=1
    data_layout="NCW" kernel_layout="IOW" out_layout="" out_dtype=""
Conv2D: strides=[1,1] padding=[0,0] dilation=[1,1] groups=1 channels=None kernel_size=None data_layout="NCHW"
    kernel_layout="OIHW" out_layout="" out_dtype=""
Conv2DTranspose: channels=None kernel_size=None strides=[1,1] output_padding=[0,0] padding=[0,0] dilation=[1,1] groups=1
    data_layout="NCHW" kernel_layout="IOHW" out_layout="" out_dtype=""
Conv2DWinograd: tile_size strides=[1,1] padding=[0,0] dilation=[1,1] groups=1 channels=None kernel_size=None
    data_layout="NCHW" kernel_layout="OIHW" out_layout="" out_dtype=""
Conv2DWinogradNNPACKWeightTransform: convolution_algorithm out_dtype=""
Conv3D: strides=[1,1,1] padding=[0,0,0] dilation=[1,1,1] groups=1 channels=None kernel_size=None data_layout="NCDHW"
    kernel_layout="OIDHW" out_layout="" out_dtype=""
Conv3DTranspose: channels=None kernel_size=None strides=[1,1,1] output_padding=[0,0,0] padding=[0,0,0] dilation=[1,1,1]
    groups=1 data_layout="NCDHW" kernel_layout="IODHW" out_layout="" out_dtype=""
Conv3DWinograd: tile_size strides=[1,1,1] padding=[0,0,0] dilation=[1,1,1] groups=1 channels=None kernel_size=None
    data_layout="NCDHW" kernel_layout="OIDHW" out_layout="" out_dtype=""
ConvGemmWeightTransform: tile_N tile_K
ConvWinogradWeightTransform: tile_size
Correlation: kernel_size=1 max_displacement=1 stride1=1 stride2=1 padding=[0,0] is_multiply=True layout="NCHW"
CropAndResize: crop_size=None layout="NCHW" method="bilinear" extrapolation_value=0 out_dtype=""
Debug: debug_func
DeformableConv2D: strides=[1,1] padding=[0,0] dilation=[1,1] deformable_groups=1 groups=1 channels=None kernel_size=None
    data_layout="NCHW" kernel_layout="OIHW" out_layout="" out_dtype=""
Dense: units out_dtype=""
DensePack: units out_dtype="" weight_layout="NC"
Dequantize: out_dtype axis=-1
DeviceCopy: src_virtual_device dst_virtual_device
Dilate: strides=[1,1] dilation_value=0
Dilation2D: strides=[1,1] padding=[0,0] dilations=[1,1] data_layout="NCHW" kernel_layout="IHW" out_dtype=""
Dropout: rate=0.5
DynExpandDims: num_newaxis=1
Einsum: equation
ExpandDims: axis num_newaxis=1
FIFOBuffer: axis=0
FixedPointMultiply: multiplier shift
FixedPointMultiplyPerAxis: is_lshift_required=False is_rshift_required=False axes
Gather: axis=None
GatherND: batch_dims=0 index_rank=None
GetValidCounts: score_threshold id_index=0 score_index=1
GlobalPool2D: layout="NCHW" out_layout=""
GridSample: method="bilinear" layout="NCHW" padding_mode="zeros" align_corners=True
GroupNorm: num_groups=0 axis=1 epsilon=1e-05 center=True scale=True
InitOp: shape dtype=""
InstanceNorm: axis=1 epsilon=1e-05 center=True scale=True
L2Normalize: eps axis
LRN: size=5 axis=1 bias=2 alpha=0.0001 beta=0.75
LayerNorm: axis=-1 epsilon=1e-05 center=True scale=True
LayoutTransform: src_layout dst_layout
LeakyRelu: alpha=0.25
Matmul: units out_dtype="" transpose_a=False transpose_b=False
MatrixSetDiag: k1=0 k2=0 super_diag_right_align=True sub_diag_right_align=False
MaxPool1D: pool_size strides=[1] dilation=[1] padding=[0] layout="NCW" out_layout="" ceil_mode=False
MaxPool2D: pool_size strides=[1,1] dilation=[1,1] padding=[0,0] layout="NCHW" out_layout="" ceil_mode=False
MaxPool3D: pool_size strides=[1,1,1] dilation=[1,1,1] padding=[0,0,0] layout="NCDHW" out_layout="" ceil_mode=False
Meshgrid: indexing="ij"
MetaScheduleLayoutTransform: index_map
MirrorPad: mode="SYMMETRIC" pad_width
MultiBoxPrior: sizes=[1] ratios=[1] steps=[-1,-1] offsets=[0.5,0.5] clip=False
MultiBoxTransformLoc: clip=True threshold=0.01 variances=[0.1,0.1,0.2,0.2] keep_background=False
Multinomial: num_samples=1
NLLLoss: reduction="mean" ignore_index
NdarraySize: dtype=""
NonMaximumSuppression: force_suppress=False top_k=-1 coord_start=2 score_index=1 id_index=0 return_indices=True
    invalid_to_bottom=False
Normal: out_shape out_dtype=""
OnDevice: virtual_device=None constrain_result=False constrain_body=True
OneHot: depth=1 axis=-1 dtype=""
PRelu: axis=1
Pad: pad_width pad_mode="constant"
Proposal: scales=[4,8,16,32] ratios=[0.5,1,2] feature_stride=16 threshold=0.7 rpn_pre_nms_top_n=6000
    rpn_post_nms_top_n=300 rpn_min_size=16 iou_loss=False
Quantize: out_dtype axis=-1
ROIAlign: pooled_size spatial_scale sample_ratio=-1 layout="NCHW" mode="avg"
ROIPool: pooled_size spatial_scale layout="NCHW"
Reduce: axis=None keepdims=False exclude=False
Repeat: repeats axis=None
Requantize: axis=-1 rounding="None" compute_dtype="None" out_dtype=""
Reshape: newshape allowzero=False
ReshapeLike: lhs_begin=0 lhs_end=None rhs_begin=0 rhs_end=None
Resize1D: size=None roi=None layout="NCW" method="linear" coordinate_transformation_mode="half_pixel"
    rounding_method="round" cubic_alpha=-0.5 cubic_exclude=0 extrapolation_value=0 out_dtype=""
Resize2D: size=None roi=None layout="NCHW" method="linear" coordinate_transformation_mode="half_pixel"
    rounding_method="round" cubic_alpha=-0.5 cubic_exclude=0 extrapolation_value=0 out_dtype=""
Resize3D: size=None roi=None layout="NCDHW" method="linear" coordinate_transformation_mode="half_pixel"
    rounding_method="round" cubic_alpha=-0.5 cubic_exclude=0 extrapolation_value=0 out_dtype=""
Reverse: axis=None
ReverseSequence: seq_axis=1 batch_axis=0
Scanop: axis=None dtype="" exclusive=None
ScatterElements: axis=0 reduction="update"
ScatterND: mode="update"
SearchSorted: right=False dtype="int32"
SequenceMask: mask_value=0 axis=0
ShapeFunc: is_input
ShapeOf: dtype=""
SimulatedQuantize: axis=-1
SliceLike: axes
SlidingWindow: axis window_shape strides
Softmax: axis=-1
SpaceToBatchND: block_shape=[1,1] paddings pad_value=0
SparseConv2D: layout="NHWC" kernel_size=[1,1]
SparseDense: sparse_lhs=False
SparseToDense: output_shape
Split: indices_or_sections axis=0
Squeeze: axis=None
Stack: axis=0
Stft: n_fft=-1 hop_length=-1 win_length=-1 normalized=False onesided=True
StridedSlice: begin end strides slice_mode="end" axes
SubPixel: block_size=1 layout="NCHW" mode="DCR"
Take: batch_dims=0 axis=None mode="clip"
ThreefryGenerate: out_shape
Tile: reps
Topk: k axis=-1 ret_type="both" is_ascend=False dtype=""
Transpose: axes
Trilu: upper=True
TupleGetItem: index
Uniform: out_shape out_dtype=""
Unique: sorted=True return_counts=False
UpSampling3D: scale_d scale_h scale_w layout="NCDHW" method="nearest_neighbor"
    coordinate_transformation_mode="half_pixel"
UpSampling: scale_h scale_w layout="NCHW" method="nearest_neighbor" align_corners=False
Variance: axis=None keepdims=False exclude=False unbiased=False
WithFuncId: fid=-1
YoloReorg: stride=1
"""


@functools.cache
def fields_of(type_key: str) -> dict[str, object]:
    """Each field's default, or `REQUIRED`."""
    stem = re.escape(type_key.removeprefix("relay.attrs.").removesuffix("Attrs"))
    row = re.search(rf"^{stem}:(.*(?:\n .*)*)", _TABLE, re.MULTILINE)
    entries = (entry.partition("=") for entry in (row[1].split() if row else ()))
    return {name: ast.literal_eval(default) if default else REQUIRED for name, _, default in entries}
