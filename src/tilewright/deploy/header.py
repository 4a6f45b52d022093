"""The C header of a standalone library. Nothing that a model names goes into it."""

from __future__ import annotations

import enum
import re
from pathlib import Path

from tilewright.runtime.driver.tensors import highest_rank
from tilewright.runtime.inputs import input_symbols
from tilewright.runtime.plan import Plan, Port
from tilewright.runtime.sizes import symbols_in

FIRST_LINE = "/* Written by Tilewright, for the shared library of the same name. */\n"
VERSION = 1
LARGEST_SIZE = 2**31 - 1
MOST_THREADS = 1024
_TAKEN = re.compile(r"(pthread|posix_spawn|tw_pool).*|argz|cnd|epoll|memfd|mtx|sem|thrd|timer|timerfd|tss")
"""The C libraries, or our own code, have a function of one of these names and _create, _destroy or _run."""


class Status(enum.IntEnum):
    OK = 0
    BAD_ARGUMENT = 1
    BAD_SIZES = 2
    BAD_INDEX = 3
    OUT_OF_MEMORY = 4
    BUSY = 5
    WRONG_CPU = 6
    BAD_VALUES = 7
    NO_ENTROPY = 8


MEANINGS = {
    Status.OK: "no error",
    Status.BAD_ARGUMENT: "a pointer is null or misaligned, or a number is out of range",
    Status.BAD_SIZES: "the model can't run with these sizes",
    Status.BAD_INDEX: "an index that came from the inputs is out of range",
    Status.OUT_OF_MEMORY: "out of memory",
    Status.BUSY: "another thread is running this instance",
    Status.WRONG_CPU: "this CPU lacks instructions that the model was compiled for",
    Status.BAD_VALUES: "one of the model's own assertions has failed",
    Status.NO_ENTROPY: "the system gave no entropy for the model's random numbers",
}

_TEMPLATE = """\
#ifndef {P}_H
#define {P}_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

#define {P}_API_VERSION {version}
#define {P}_INPUTS {inputs}
#define {P}_OUTPUTS {outputs}
#define {P}_SIZES {sizes} /* how many sizes are left open until the model runs */
#define {P}_MAX_RANK {rank}

/* What the functions that return an int give. */
enum {{
{statuses}
}};

/* Threads and working memory. One caller at a time may run an instance; all instances share the weights. */
typedef struct {p}_instance {p}_instance;

/* An input or an output. Its elements lie in row-major order; one of under 8 bits has the low bits of a byte. */
typedef struct {{
    const char *name;
    const char *dtype; /* "float32", "int64", ... */
    int64_t bytes;
    int64_t rank;
    int64_t shape[{P}_MAX_RANK];
}} {p}_tensor;

/* `threads` is at most {threads}. Zero means as many as the model was compiled for, or as there are CPUs if fewer. */
int {p}_create(int threads, {p}_instance **instance);

/* Ends the threads and frees the memory of an instance that is not running. NULL is allowed. */
void {p}_destroy({p}_instance *instance);

/* `sizes` holds {P}_SIZES values, and may be NULL if that is none. Each array has the bytes that {p}_input or
   {p}_output gives for those sizes, and is aligned for its type. An output may overlap no other array. */
int {p}_run({p}_instance *instance, const int64_t *sizes, const void *const *inputs, void *const *outputs);

/* Describe a tensor, as it is for these sizes. */
int {p}_input(int index, const int64_t *sizes, {p}_tensor *tensor);
int {p}_output(int index, const int64_t *sizes, {p}_tensor *tensor);
{optional}
/* The model's name for sizes[index], or NULL. Like all texts here, it lasts as long as the library. */
const char *{p}_size_name(int index);

/* What a status means, and in more detail why the instance's last run failed ("" if it did not). */
const char *{p}_status_text(int status);
const char *{p}_last_error(const {p}_instance *instance);

#ifdef __cplusplus
}}
#endif

#endif
"""
_RESULT = """
/* Only a run tells the shapes of some outputs. For those, {p}_output gives -1 as the bytes and as each size or rank
   that it can't know, and {p}_run ignores their places in `outputs`. After a run with no error, this describes one,
   and points `data` at its elements, which last until the instance is next run, reset or destroyed. */
int {p}_result(const {p}_instance *instance, int index, {p}_tensor *tensor, const void **data);
#define {P}_HAS_RESULT 1
"""
_RESET = """
/* Each instance holds the model's state, which a run that fails leaves as it was. This starts it again. */
int {p}_reset({p}_instance *instance);
#define {P}_HAS_RESET 1
"""


def prefix_for(path: str) -> str:
    """What the library's C names begin with: its file's name, as an identifier."""
    stem = re.sub(r"\W", "_", Path(path).stem, flags=re.ASCII)
    return stem if stem[:1].isalpha() and not _TAKEN.fullmatch(stem) else f"model_{stem}"


def is_open(plan: Plan, output: Port) -> bool:
    """Whether the inputs' sizes don't tell its shape."""
    return not set(symbols_in(output.shape)) <= set(input_symbols(plan.inputs))


def header_text(plan: Plan, prefix: str) -> str:
    statuses = [f"    {prefix.upper()}_{status.name} = {status.value}, /* {MEANINGS[status]} */" for status in Status]
    optional = [_RESULT] if any(is_open(plan, port) for port in plan.outputs) else []
    optional += [_RESET] if plan.states else []
    return FIRST_LINE + _TEMPLATE.format(
        p=prefix,
        P=prefix.upper(),
        version=VERSION,
        threads=MOST_THREADS,
        inputs=len(plan.inputs),
        outputs=len(plan.outputs),
        sizes=len(input_symbols(plan.inputs)),
        rank=max(1, highest_rank(plan)),
        optional="".join(optional).format(p=prefix, P=prefix.upper()),
        statuses="\n".join(statuses),
    )
