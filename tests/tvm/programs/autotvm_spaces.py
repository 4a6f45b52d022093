"""Walking a space of configurations, and choosing fallbacks."""

from tvm import autotvm
from tvm.autotvm.task.space import FallbackConfigEntity, get_factors, get_pow2s
from tvm.autotvm.tuner import metric

space = autotvm.ConfigSpace()
space.define_split("tile", space.axis(8), num_outputs=2)
space.define_knob("unroll", [1, 2, 3])
space.multi_filter(lambda knobs: knobs["tile"].size[1] * knobs["unroll"].val < 7)
print(len(space), space.range_length, space.dims, space.point2knob(5), space.knob2point([1, 2]))
print([index for index in range(12) if space.is_index_valid(index)], space.subrange_length(0, 6))
print(space.get_next_index(2), space.get_next_index(9), space.get_next_index(4, -1), space.get_next_index(0, 3))
print(space.get(5).get_flatten_feature(), sorted(int(index) for index in space.sample_ints(7)))
print(space.is_index_valid(space.random_walk(0)), space.get_rand_index(4, 6, to_exclude=[4]))
print([each.size for each in space.space_map["tile"].entities], get_factors(12), get_pow2s(12))

fallback = FallbackConfigEntity()
fallback.define_split("rows", fallback.axis(128), num_outputs=3)
fallback.fallback_split("rows", [-1, 8, 4])
fallback.define_split("rows", fallback.axis(128), num_outputs=3)
print(fallback["rows"].size)

ranks = [1, 0, 3, 2]
print(metric.recall_curve(ranks), metric.recall_curve(ranks, 2), metric.cover_curve(ranks))
print(metric.max_curve([1, 3, 2]), metric.mean_curve([1, 3, 2]), int(autotvm.MeasureErrorNo.RUN_TIMEOUT))
