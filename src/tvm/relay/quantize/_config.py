"""The options of quantization."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, fields

from tilewright.dtype import as_dtype
from tilewright.ops.rules import one_of
from tvm._config import require_known
from tvm._scopes import Scope, innermost
from tvm._views import Object
from tvm.error import InvalidValue
from tvm.relay.expr import Call

_KINDS = ("identity", "input", "weight", "activation")
_INTEGERS = ("int8", "int16", "int32", "int64")


class QAnnotateKind:
    IDENTITY, INPUT, WEIGHT, ACTIVATION = range(4)


def kind2str(kind: int) -> str:
    if kind not in range(len(_KINDS)):
        raise InvalidValue(f"{kind!r} is not a QAnnotateKind")
    return _KINDS[kind]


@dataclass(eq=False, kw_only=True)
class QConfig(Scope, Object):
    """Made by `qconfig`. The input and the weight are a layer's factors, and the activation is its sum."""

    nbit_input: int = 8
    nbit_weight: int = 8
    nbit_activation: int = 32
    dtype_input: str = "int8"
    dtype_weight: str = "int8"
    dtype_activation: str = "int32"
    calibrate_mode: str = "global_scale"
    global_scale: float = 8.0
    weight_scale: str = "power2"
    skip_dense_layer: bool = True
    skip_conv_layers: Sequence[int] | None = (0,)
    do_simulation: bool = False
    round_for_shift: bool = True
    debug_enabled_ops: Sequence[str] | None = None
    rounding: str = "UPWARD"
    calibrate_chunk_by: int = -1
    partition_conversions: str = "disabled"

    def __post_init__(self) -> None:
        for kind in _KINDS[1:]:
            dtype, nbit = getattr(self, f"dtype_{kind}"), getattr(self, f"nbit_{kind}")
            one_of(dtype, _INTEGERS, f"dtype_{kind}")
            if not isinstance(nbit, numbers.Integral) or not 2 <= int(nbit) <= as_dtype(dtype).bits:
                raise InvalidValue(f"nbit_{kind} must be from 2 to the bits of dtype_{kind}, {dtype}, not {nbit!r}")
        one_of(self.calibrate_mode, ("global_scale", "kl_divergence", "percentile"), "calibrate_mode")
        one_of(self.weight_scale, ("power2", "max"), "weight_scale")
        one_of(self.rounding, ("UPWARD", "TONEAREST"), "rounding")
        one_of(self.partition_conversions, ("disabled", "enabled", "fully_integral"), "partition_conversions")
        if not isinstance(self.global_scale, numbers.Real) or not 0 < self.global_scale < math.inf:
            raise InvalidValue(f"global_scale must be a positive number, not {self.global_scale!r}")
        chunk = self.calibrate_chunk_by
        if not isinstance(chunk, numbers.Integral) or not (chunk > 0 or chunk == -1):
            raise InvalidValue(f"calibrate_chunk_by must be a positive whole number or -1, not {chunk!r}")
        if not self.round_for_shift:
            raise InvalidValue("round_for_shift=False is not supported: results are always rounded, never shifted")
        if self.skip_conv_layers is not None:
            self.skip_conv_layers = [int(index) for index in self.skip_conv_layers]

    def guard(self, ref_call: Call) -> bool:
        """Whether `debug_enabled_ops` lets a call be quantized."""
        return self.debug_enabled_ops is None or ref_call.op.name in self.debug_enabled_ops

    def get_nbit_by_kind(self, kind: int) -> int:
        return getattr(self, f"nbit_{kind2str(kind)}")

    def get_dtype_by_kind(self, kind: int) -> str:
        return getattr(self, f"dtype_{kind2str(kind)}")


def qconfig(**kwargs: object) -> QConfig:
    """Options for `quantize`, which hold inside a `with` block."""
    require_known(kwargs, [each.name for each in fields(QConfig)], "qconfig")
    return QConfig(**kwargs)  # type: ignore[arg-type]


def current_qconfig() -> QConfig:
    return innermost(QConfig) or QConfig(skip_conv_layers=None)
