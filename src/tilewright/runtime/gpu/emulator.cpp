// Schedules the threads of one cluster of blocks after another, each thread on a stack of its own. It follows emulator.h.
//
// A warp runs ahead as far as the next barrier, and a thread as far as the next shuffle, so a kernel that lacks a
// barrier gives a wrong result here too.
#define _XOPEN_SOURCE 700
#define _DARWIN_C_SOURCE
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

namespace {

constexpr int MOST_LANES = 64, STACK_BYTES = 1 << 20;

enum State { READY, WAITING, AT_SHUFFLE, AT_BARRIER, DONE };

struct Thread {
  jmp_buf resume;
  jmp_buf start;
  bool has_stack, started;
  State state;
  tw_dim3 index;
  unsigned value;
  int source;
  const unsigned* awaited;
};

Thread threads[TW_MOST_THREADS], *current;
jmp_buf scheduler, abandon;
tw_machine machine;
void (*entry)(tw_machine*, const tw_argument*);
const tw_argument* arguments;
alignas(1024) unsigned char shared[TW_MOST_BLOCKS][TW_MOST_SHARED_BYTES];
char message[300];

[[noreturn]] void stop(const char* problem) {
  tw_dim3 t = machine.thread, b = machine.block;
  snprintf(message, sizeof message, "%s, in thread (%u, %u, %u) of block (%u, %u, %u)", problem, t.x, t.y, t.z, b.x,
           b.y, b.z);
  _longjmp(abandon, 1);
}

void fail(const char* problem, int origin, long long index, long long size) {
  char place[40] = "a shared or local array", text[200];
  if (origin) snprintf(place, sizeof place, "argument %d", origin);
  snprintf(text, sizeof text, "index %lld %s: %s has %lld elements", index, problem, place, size);
  stop(text);
}

void suspend(State state) {
  current->state = state;
  if (!_setjmp(current->resume)) _longjmp(scheduler, 1);
}

void barrier() { suspend(AT_BARRIER); }

unsigned shuffle(unsigned value, int source) {
  current->value = value;
  current->source = source;
  suspend(AT_SHUFFLE);
  return current->value;
}

void await_change(const unsigned* word) {
  current->awaited = word;
  current->value = *word;
  suspend(WAITING);
}

// Contexts make a system call at each switch, so one is used only to get onto a new stack.
void live() {
  _setjmp(current->start);
  entry(&machine, arguments);
  current->state = DONE;
  _longjmp(scheduler, 1);
}

__attribute__((noinline)) void advance(Thread* thread, int lane) {
  current = thread;
  machine.thread = thread->index;
  machine.lane = lane;
  machine.number = thread - threads;
  if (_setjmp(scheduler)) return;
  bool started = thread->started;
  thread->started = true;
  if (thread->has_stack) _longjmp(started ? thread->resume : thread->start, 1);
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_size = STACK_BYTES;
  if (!(context.uc_stack.ss_sp = malloc(STACK_BYTES))) stop("out of memory for a stack");
  thread->has_stack = true;
  makecontext(&context, live, 0);
  setcontext(&context);
}

// Runs the threads until some must wait or all are in the same state, and tells whether any moved.
bool run_warp(Thread* lanes, int count) {
  for (bool moved = false;;) {
    bool waiting = false;
    for (int lane = 0; lane < count; ++lane) {
      Thread& thread = lanes[lane];
      if (thread.state == READY || (thread.state == WAITING && *thread.awaited != thread.value)) {
        advance(&thread, lane);
        moved = true;
      }
      waiting |= thread.state == WAITING;
    }
    if (waiting) return moved;
    for (int lane = 0; lane < count; ++lane)
      if (lanes[lane].state != lanes[0].state) stop("only some threads of a warp reach a barrier or a shuffle");
    if (lanes[0].state != AT_SHUFFLE) return moved;
    unsigned values[MOST_LANES];
    memset(values, 0xff, sizeof values);
    for (int lane = 0; lane < count; ++lane) values[lane] = lanes[lane].value;
    for (int lane = 0; lane < count; ++lane) lanes[lane].value = values[lanes[lane].source], lanes[lane].state = READY;
  }
}

// Runs each warp as far as it can go, opens the barrier if all are there, and tells whether any moved.
bool run_block(Thread* block, int count) {
  bool moved = false;
  for (int first = 0; first < count; first += machine.warp_size)
    moved |= run_warp(block + first, min(machine.warp_size, count - first));
  for (int n = 0; n < count; ++n)
    if (block[n].state == WAITING) return moved;
  State state = block[0].state;
  for (int n = 0; n < count; ++n) {
    if (block[n].state != state) stop("only some threads of a block reach a barrier");
    if (state == AT_BARRIER) block[n].state = READY;
  }
  return moved;
}

void run_cluster(tw_dim3 first, int blocks, int count) {
  ++machine.clusters;
  for (int n = 0; n < blocks * count; ++n) threads[n].started = false, threads[n].state = READY;
  for (int rank = 0; rank < blocks; ++rank) memset(shared[rank], 0xff, machine.shared_bytes);
  for (bool moved = true; moved;) {
    moved = false;
    for (int rank = 0; rank < blocks; ++rank) {
      machine.block = {first.x + rank, first.y, first.z};
      machine.rank = rank;
      machine.shared = shared[rank];
      moved |= run_block(threads + rank * count, count);
    }
  }
  for (int n = 0; n < blocks * count; ++n)
    if (threads[n].state != DONE) stop("threads wait for each other for ever");
}

}  // namespace

// `setting` holds the grid, the block, the bytes of shared memory, the warp size and the blocks of a cluster.
// Gives the problem, if any.
TW_EXPORT const char* tw_run(decltype(entry) kernel, const tw_argument* words, const long long* setting) {
  const long long *grid = setting, *block = setting + 3;
  int blocks = setting[8], count = block[0] * block[1] * block[2];
  entry = kernel;
  arguments = words;
  machine = {{}, {}, 0, (int)setting[7], nullptr, setting[6], barrier, shuffle, fail, await_change,
             0, 0, blocks * count, machine.clusters};
  for (unsigned n = 0; n < blocks * count; ++n)
    threads[n].index = {n % (unsigned)block[0], n / (unsigned)block[0] % (unsigned)block[1],
                        n % count / (unsigned)(block[0] * block[1])};
  if (_setjmp(abandon)) return message;
  for (unsigned z = 0; z < grid[2]; ++z)
    for (unsigned y = 0; y < grid[1]; ++y)
      for (unsigned x = 0; x < grid[0]; x += blocks) run_cluster({x, y, z}, blocks, count);
  return nullptr;
}
