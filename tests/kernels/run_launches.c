/* Runs a Plan's launches on its own thread pool, with no Python. Standard input holds, in 64-bit words:
     threads, launches, scratch bytes for each thread, bytes of memory;
     for each launch: its kernel, its tasks, how many arguments, and for each whether it is an offset, and its value;
   and then the memory, which goes to standard output afterwards. The layout's constants are given as macros. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

extern void *const kernels[];
void tw_pool_start(void *pool, int64_t threads);
void tw_pool_run(void *pool, int64_t *job);

static void take(void *destination, size_t nbytes) {
    if (fread(destination, 1, nbytes, stdin) != nbytes) exit(2);
}

static int64_t word(void) {
    int64_t value;
    take(&value, sizeof value);
    return value;
}

static void *zeros(size_t nbytes) {
    nbytes = nbytes / 128 * 128 + 128;
    return memset(aligned_alloc(128, nbytes), 0, nbytes);
}

int main(void) {
    int64_t threads = word(), count = word(), stride = word(), nbytes = word();
    char *memory = zeros(nbytes);
    int64_t *table = zeros(8 * LAUNCH_WORDS * count), job[JOB_WORDS] = {0};
    for (int64_t *row = table; row < table + LAUNCH_WORDS * count; row += LAUNCH_WORDS) {
        row[LAUNCH_FUNCTION] = (int64_t)kernels[word()];
        row[LAUNCH_TASKS] = word();
        int64_t length = word(), *arguments = zeros(8 * (1 + length));
        for (int64_t n = 1; n <= length; n++) {
            int64_t base = word() ? (int64_t)memory : 0;
            arguments[n] = base + word();
        }
        row[LAUNCH_ARGUMENTS] = (int64_t)arguments;
    }
    take(memory, nbytes);
    job[JOB_LAUNCHES] = (int64_t)table;
    job[JOB_COUNT] = count;
    job[JOB_SCRATCH] = (int64_t)zeros(stride * threads);
    job[JOB_SCRATCH_STRIDE] = stride;
    void *pool = zeros(8 * (POOL_HEADER + threads * LINE));
    tw_pool_start(pool, threads);
    tw_pool_run(pool, job);
    return fwrite(memory, 1, nbytes, stdout) != (size_t)nbytes;
}
