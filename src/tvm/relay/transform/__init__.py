"""Passes over Relay modules. See docs/relay-passes.md."""

from tvm.relay.transform._constants import DivToMul, DynamicToStatic, FoldConstant, FoldConstantExpr
from tvm.relay.transform._continuations import ToCPS, to_cps, un_cps
from tvm.relay.transform._fake_quantization import FakeQuantizationToInteger
from tvm.relay.transform._functions import EtaExpand, Inline, LambdaLift, PartialEvaluate, RemoveUnusedFunctions
from tvm.relay.transform._fusion import DefuseOps, FuseOps
from tvm.relay.transform._hooks import Legalize, MergeComposite
from tvm.relay.transform._layouts import AlterOpLayout, ConvertLayout, LayoutConfig
from tvm.relay.transform._lets import (
    DeadCodeElimination,
    ToANormalForm,
    ToANormalFormExpr,
    ToBasicBlockNormalForm,
    ToGraphNormalForm,
)
from tvm.relay.transform._passes import (
    FunctionPass,
    InferType,
    InferTypeLocal,
    build_config,
    function_pass,
    mangle_module_name,
)
from tvm.relay.transform._pipeline import CanonicalizeCast, LazyGradientInit, ManifestLifetimes, before_build
from tvm.relay.transform._recast import recast
from tvm.relay.transform._simplify import (
    CanonicalizeOps,
    EliminateCommonSubexpr,
    FastMath,
    FlattenAtrousConv,
    FoldExplicitPadding,
    SimplifyExpr,
    SimplifyInference,
    SplitArgs,
)
from tvm.relay.transform._spans import AnnotateSpans, CapturePostDfsIndexInSpans
from tvm.relay.transform._sparse import Conv2dToSparse, Conv2dToSparse2, DenseToSparse, SimplifyFCTranspose
from tvm.relay.transform._weights import (
    BackwardFoldScaleAxis,
    BatchingOps,
    CombineParallelBatchMatmul,
    CombineParallelConv2D,
    CombineParallelDense,
    FoldScaleAxis,
    ForwardFoldScaleAxis,
)
from tvm.relay.transform.flexible_shape import ChangeBatch, FlexibleShapeDispatch
from tvm.relay.transform.gradients import FirstOrderGradient, gradient
from tvm.relay.transform.mixed_precision import ToMixedPrecision
from tvm.transform import ModulePass, Pass, PassContext, PassInfo, Sequential, module_pass
