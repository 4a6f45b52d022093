"""A model with a branch, a loop, a size from data, and every operation on sequences and optionals."""

import numpy as np
from onnx import parser

EVERY_INSTRUCTION = parser.parse_model(
    """<ir_version: 10, opset_import: ["" : 21]>
    net (float[n] x, int64 turns, optional(float[2]) extra, seq(float[2]) given)
            => (float[?] joined, float[?, 2] stacked, float[?] cut, int64 count, optional(float[?]) wrapped) {
        start = SequenceConstruct(x)
        grown, stacked = Loop(turns, , start) <body = body (int64 i, bool c, seq(float[?]) held)
                => (bool more, seq(float[?]) next, float[2] row) {
            more = Identity(c)
            present = OptionalHasElement(extra)
            row = If(present) <
                then_branch = a () => (float[2] y) { y = OptionalGetElement(extra) },
                else_branch = b () => (float[2] z) { z = SequenceAt(given, i) }
            >
            next = SequenceInsert(held, row)
        }>
        rest = SequenceErase(grown)
        count = SequenceLength(rest)
        joined = ConcatFromSequence <axis = 0> (rest)
        zero = Constant <value_ints = [0]> ()
        end = Unsqueeze(turns, zero)
        cut = Slice(joined, zero, end)
        wrapped = Optional(cut)
    }"""
)
FEEDS = {"x": np.float32([1, 2, 3]), "turns": np.array(2), "given": [np.float32([4, 5]), np.float32([6, 7])]}
RESULTS = [[1, 2, 3, 4, 5], [[4, 5], [6, 7]], [1, 2], 2, [1, 2]]
