"""From a schedule to the loop IR. Internal.

`nests` places each stage and finds what it must compute there, with the intervals of `spans`. `emit` writes the loops,
and `threads` or `tasks` make kernels of them for a GPU or a CPU. `program` runs those in order.
"""
