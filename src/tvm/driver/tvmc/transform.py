"""The changes of layout and of precision that `tune` and `compile` make first."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

from tvm import relay
from tvm.error import InvalidValue
from tvm.ir import IRModule
from tvm.relay.testing.temp_op_attr import TempOpAttr
from tvm.relay.transform.mixed_precision import MIXED_PRECISION_ALWAYS
from tvm.transform import PassContext

_CONVOLUTIONS = ("nn.conv2d", "nn.conv2d_transpose", "qnn.conv2d")


@dataclass(frozen=True)
class Transforms:
    desired_layout: str | Sequence[str] | None = None
    desired_layout_ops: Sequence[str] | None = None
    mixed_precision: bool = False
    mixed_precision_ops: Sequence[str] | None = None
    mixed_precision_calculation_type: str | None = None
    mixed_precision_acc_type: str | None = None

    def apply(self, mod: IRModule) -> IRModule:
        if self.desired_layout:
            mod = convert_graph_layout(mod, self.desired_layout, self.desired_layout_ops)
        if self.mixed_precision:
            calculation = self.mixed_precision_calculation_type or "float16"
            accumulation = self.mixed_precision_acc_type or calculation
            mod = convert_to_mixed_precision(mod, self.mixed_precision_ops, calculation, accumulation)
        return mod


def convert_graph_layout(
    mod: IRModule, desired_layouts: str | Sequence[str], ops: Sequence[str] | None = None
) -> IRModule:
    """One layout for all those operators, or one for each. "NHWC:HWIO" names the kernel's too."""
    layouts, names = (
        [desired_layouts] if isinstance(desired_layouts, str) else list(desired_layouts),
        ops or _CONVOLUTIONS,
    )
    if len(layouts) not in (1, len(names)):
        raise InvalidValue(f"give one layout, or one for each of {', '.join(names)}, not {len(layouts)}")
    pairs = [[*layout.split(":", 1), "default"][:2] for layout in layouts] * (len(names) // len(layouts))
    with PassContext(opt_level=3):
        return relay.transform.ConvertLayout(dict(zip(names, pairs, strict=True)))(mod)


def convert_to_mixed_precision(
    mod: IRModule, ops: Sequence[str] | None = None, calculation_type: str = "float16", acc_type: str = "float16"
) -> IRModule:
    """Those operators always compute in the narrow type. The results of the model keep their types."""

    def rule(call: relay.Call, narrow: str) -> list[int | str]:
        return [MIXED_PRECISION_ALWAYS, acc_type, narrow]

    with contextlib.ExitStack() as stack:
        for name in ops or ("nn.conv2d", "nn.dense", "nn.matmul"):
            stack.enter_context(TempOpAttr(name, "FTVMMixedPrecisionConversionType", rule))
        stack.enter_context(PassContext(opt_level=3, config={"relay.ToMixedPrecision.keep_orig_output_dtype": True}))
        return relay.transform.ToMixedPrecision(calculation_type)(mod)
