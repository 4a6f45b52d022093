"""Quantizes the convolutions and dense layers of a Relay module. See docs/quantisation.md."""

from tvm.relay.quantize._annotate import (
    QuantizeContext,
    annotate,
    partition,
    quantize_context,
    register_annotate_function,
    register_partition_function,
)
from tvm.relay.quantize._calibrate import calibrate
from tvm.relay.quantize._config import QAnnotateKind, QConfig, current_qconfig, kind2str, qconfig
from tvm.relay.quantize._conversions import partition_conversions
from tvm.relay.quantize._pipeline import prerequisite_optimize, quantize
from tvm.relay.quantize._realize import realize
