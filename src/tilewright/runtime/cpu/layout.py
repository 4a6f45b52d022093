"""The memory that Python shares with the generated thread pool, in 64-bit words. Saved files depend on it."""

LINE = 16
"""Counters lie this far apart, so that no two share a cache line or its prefetched neighbour."""

# A row of the table of launches.
LAUNCH_FUNCTION, LAUNCH_ARGUMENTS, LAUNCH_TASKS, LAUNCH_WORDS = range(4)

# A job: what one call of the pool runs. If JOB_TIMES is not null, it gets a timespec before and after each launch.
JOB_LAUNCHES, JOB_COUNT, JOB_SCRATCH, JOB_SCRATCH_STRIDE, JOB_TIMES, JOB_WORDS = range(6)

POOL_HEADER = 9 * LINE


def pool_words(threads: int) -> int:
    return POOL_HEADER + threads * LINE
