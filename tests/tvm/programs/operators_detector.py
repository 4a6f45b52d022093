"""The end of a detector: anchors, decoded boxes, and suppression of those that overlap."""

import numpy as np

import tvm
from tvm import relay

features = relay.var("features", shape=(1, 1, 2, 2))
scores, moves = relay.var("scores", shape=(1, 3, 8)), relay.var("moves", shape=(1, 32))
anchors = relay.vision.multibox_prior(features, sizes=(0.7, 0.5), clip=True)
rows, count = relay.vision.multibox_transform_loc(scores, moves, anchors, threshold=0.0)
positions = relay.const(np.arange(8, dtype="int32")[None])
kept = relay.vision.non_max_suppression(
    rows, count, positions, iou_threshold=0.3, force_suppress=True, return_indices=False, invalid_to_bottom=True
)

random = np.random.RandomState(1)
module = tvm.IRModule.from_expr(relay.Function([features, scores, moves], kept))
with tvm.transform.PassContext(config={"tir.disable_cse_tir": True}):
    run = relay.create_executor("graph", module).evaluate()
for row in run(*(random.rand(*shape).astype("float32") for shape in [(1, 1, 2, 2), (1, 3, 8), (1, 32)])).numpy()[0]:
    print(*(f"{x:.3f}" for x in row))
