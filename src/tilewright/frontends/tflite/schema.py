"""The numbers by which a TFLite file names its operators, its types and the fields of its options."""

_OPERATORS = """
ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE EMBEDDING_LOOKUP FLOOR
FULLY_CONNECTED HASHTABLE_LOOKUP L2_NORMALIZATION L2_POOL_2D LOCAL_RESPONSE_NORMALIZATION LOGISTIC LSH_PROJECTION LSTM
MAX_POOL_2D MUL RELU RELU_N1_TO_1 RELU6 RESHAPE RESIZE_BILINEAR RNN SOFTMAX SPACE_TO_DEPTH SVDF TANH CONCAT_EMBEDDINGS
SKIP_GRAM CALL CUSTOM EMBEDDING_LOOKUP_SPARSE PAD UNIDIRECTIONAL_SEQUENCE_RNN GATHER BATCH_TO_SPACE_ND
SPACE_TO_BATCH_ND TRANSPOSE MEAN SUB DIV SQUEEZE UNIDIRECTIONAL_SEQUENCE_LSTM STRIDED_SLICE BIDIRECTIONAL_SEQUENCE_RNN
EXP TOPK_V2 SPLIT LOG_SOFTMAX DELEGATE BIDIRECTIONAL_SEQUENCE_LSTM CAST PRELU MAXIMUM ARG_MAX MINIMUM LESS NEG PADV2
GREATER GREATER_EQUAL LESS_EQUAL SELECT SLICE SIN TRANSPOSE_CONV SPARSE_TO_DENSE TILE EXPAND_DIMS EQUAL NOT_EQUAL LOG
SUM SQRT RSQRT SHAPE POW ARG_MIN FAKE_QUANT REDUCE_PROD REDUCE_MAX PACK LOGICAL_OR ONE_HOT LOGICAL_AND LOGICAL_NOT
UNPACK REDUCE_MIN FLOOR_DIV REDUCE_ANY SQUARE ZEROS_LIKE FILL FLOOR_MOD RANGE RESIZE_NEAREST_NEIGHBOR LEAKY_RELU
SQUARED_DIFFERENCE MIRROR_PAD ABS SPLIT_V UNIQUE CEIL REVERSE_V2 ADD_N GATHER_ND COS WHERE RANK ELU REVERSE_SEQUENCE
MATRIX_DIAG QUANTIZE MATRIX_SET_DIAG ROUND HARD_SWISH IF WHILE NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 SCATTER_ND
SELECT_V2 DENSIFY SEGMENT_SUM BATCH_MATMUL PLACEHOLDER_FOR_GREATER_OP_CODES CUMSUM CALL_ONCE BROADCAST_TO RFFT2D
CONV_3D IMAG REAL COMPLEX_ABS HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_SIZE REDUCE_ALL CONV_3D_TRANSPOSE
VAR_HANDLE READ_VARIABLE ASSIGN_VARIABLE BROADCAST_ARGS RANDOM_STANDARD_NORMAL BUCKETIZE RANDOM_UNIFORM MULTINOMIAL
GELU DYNAMIC_UPDATE_SLICE RELU_0_TO_1 UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_SUM ATAN2
UNSORTED_SEGMENT_MIN SIGN BITCAST BITWISE_XOR RIGHT_SHIFT STABLEHLO_LOGISTIC STABLEHLO_ADD STABLEHLO_DIVIDE
STABLEHLO_MULTIPLY STABLEHLO_MAXIMUM STABLEHLO_RESHAPE STABLEHLO_CLAMP STABLEHLO_CONCATENATE STABLEHLO_BROADCAST_IN_DIM
STABLEHLO_CONVOLUTION STABLEHLO_SLICE STABLEHLO_CUSTOM_CALL STABLEHLO_REDUCE STABLEHLO_ABS STABLEHLO_AND
STABLEHLO_COSINE STABLEHLO_EXPONENTIAL STABLEHLO_FLOOR STABLEHLO_LOG STABLEHLO_MINIMUM STABLEHLO_NEGATE STABLEHLO_OR
STABLEHLO_POWER STABLEHLO_REMAINDER STABLEHLO_RSQRT STABLEHLO_SELECT STABLEHLO_SUBTRACT STABLEHLO_TANH
STABLEHLO_SCATTER STABLEHLO_COMPARE STABLEHLO_CONVERT STABLEHLO_DYNAMIC_SLICE STABLEHLO_DYNAMIC_UPDATE_SLICE
STABLEHLO_PAD STABLEHLO_IOTA STABLEHLO_DOT_GENERAL STABLEHLO_REDUCE_WINDOW STABLEHLO_SORT STABLEHLO_WHILE
STABLEHLO_GATHER STABLEHLO_TRANSPOSE DILATE STABLEHLO_RNG_BIT_GENERATOR REDUCE_WINDOW STABLEHLO_COMPOSITE
STABLEHLO_SHIFT_LEFT STABLEHLO_CBRT STABLEHLO_CASE
"""
OPERATORS = dict(enumerate(_OPERATORS.split()))

_TYPES = """
float32 float16 int32 uint8 int64 string bool int16 complex64 int8 float64 complex128 uint64 resource variant uint32
uint16 int4 bfloat16 int2 uint4 float8_e4m3fn float8_e5m2
"""
TYPES = dict(enumerate(_TYPES.split()))

_WINDOW = "padding:b stride_w:i stride_h:i"
_DILATION = "dilation_w:i dilation_h:i"
OPTIONS = {
    1: f"{_WINDOW} activation:b {_DILATION} bias_type:b",
    2: f"{_WINDOW} depth_multiplier:i activation:b {_DILATION}",
    5: f"{_WINDOW} filter_w:i filter_h:i activation:b",
    8: "activation:b weights_format:b keep_num_dims:b asymmetric_inputs:b bias_type:b",
    9: "beta:f",
    10: "axis:i activation:b",
    11: "activation:b pot_scale_int16:b",
    12: "activation:b",
    13: "radius:i bias:f alpha:f beta:f",
    15: "new_height:i new_width:i align_corners:b half_pixel_centers:b",
    17: "new_shape:v",
    19: "block_size:i",
    21: "activation:b",
    23: "axis:i batch_dims:i",
    27: "keep_dims:b",
    28: "activation:b pot_scale_int16:b",
    29: "activation:b",
    30: "squeeze_dims:v",
    32: "begin_mask:i end_mask:i ellipsis_mask:i new_axis_mask:i shrink_axis_mask:i offset:b",
    35: "num_splits:i",
    37: "in_type:b out_type:b",
    40: "out_type:b",
    49: f"{_WINDOW} activation:b bias_type:b",
    55: "out_type:b",
    57: "out_type:b",
    59: "values_count:i axis:i",
    61: "axis:i",
    64: "num:i axis:i",
    71: "activation:b cell_clip:f proj_clip:f time_major:b asymmetric_inputs:b diagonal_recurrent_tensors:b",
    74: "align_corners:b half_pixel_centers:b",
    75: "alpha:f",
    77: "mode:b",
    79: "num_splits:i",
    87: "seq_dim:i batch_dim:i",
    92: "then_subgraph:i else_subgraph:i",
    93: "cond_subgraph:i body_subgraph:i",
    94: "block_size:i",
    101: "adj_x:b adj_y:b asymmetric_inputs:b",
    102: "exclusive:b reverse:b",
    103: "init_subgraph:i",
    106: f"padding:b stride_d:i stride_w:i stride_h:i activation:b dilation_d:i {_DILATION}",
    111: "container:s shared_name:s",
    116: "approximate:b",
}
"""Each table's fields in order, by its number in the union BuiltinOptions.

A field is a byte (b), an integer (i), a float (f), a vector of integers (v), text (s), or of no interest (x).
"""
MORE_OPTIONS = {21: "name:x decomposition_subgraph:i attributes:x attributes_format:x version:x"}
"""Of the union BuiltinOptions2."""
