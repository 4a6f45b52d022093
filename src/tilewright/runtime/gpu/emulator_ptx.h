// What the PTX instructions of our kernels mean. It follows emulator.h.
//
// An instruction takes pointers to its result's registers, and then its operands, a vector as an array of registers.
namespace tw_ptx {

constexpr int LANES = 32, CHUNK = 16, MOST_COPIES = 128, MOST_STORES = 16;

struct Copy { void* destination; const void* source; int nbytes, batch; };
struct TensorMap { int element_bytes; long long width, stride; int box_rows, box_columns; };
struct Box { TensorMap map; char *shared, *global; int rows, nbytes; };

struct Thread {
  long long cluster;
  int turn, batches, copies, stores;
  unsigned cluster_phase;
  unsigned offered[2][16];
  Copy copy[MOST_COPIES];
  Box store[MOST_STORES];
};
static Thread threads[TW_MOST_THREADS];

static Thread& self() {
  Thread& thread = threads[tw->number];
  if (thread.cluster != tw->clusters) thread.turn = thread.batches = thread.copies = thread.stores = 0;
  thread.cluster = tw->clusters;
  return thread;
}

template <class T> char* checked(Pointer<T> p, long long nbytes, int alignment = CHUNK) {
  p[(nbytes - 1) / (long long)sizeof(T)];
  if ((unsigned long long)&p[0] % alignment) tw->fail("is misaligned", p.origin, p.offset, p.size);
  return (char*)&p[0];
}

template <class... T> void nothing(const T&...) {}
static void prefetch_map(TensorMap) {}
template <class T> void pin(T* const (&)[4]) {}
static void meet_warp(int) { tw->shuffle(0, 0); }

// Gives where lane 0's words are. Turns alternate, as a lane may offer its next before another has read these.
struct Offers {
  Thread* first;
  int turn;
  const unsigned* operator[](int lane) const { return first[lane].offered[turn]; }
};
static Offers exchange(const void* words, int nbytes) {
  Thread& thread = self();
  __builtin_memcpy(thread.offered[thread.turn ^= 1], words, nbytes);
  meet_warp(0);
  return {&thread - tw->lane, thread.turn};
}

static void any_in_warp(int* const (&any)[1], int own) {
  Offers lanes = exchange(&own, sizeof own);
  *any[0] = 0;
  for (int lane = 0; lane < LANES; ++lane) *any[0] |= lanes[lane][0] != 0;
}

// Copies. The destination is spoilt at once and filled as late as it may be, so that a missing wait shows.

template <class T, class U> void copy_chunk(Pointer<T> destination, Pointer<U> source, int nbytes) {
  Thread& thread = self();
  if (thread.copies == MOST_COPIES) tw->fail("starts too many copies", source.origin, source.offset, source.size);
  char* to = checked(destination, CHUNK);
  thread.copy[thread.copies++] = {to, nbytes ? checked(source, nbytes) : to, nbytes, thread.batches};
  __builtin_memset(to, 0xff, CHUNK);
}
static void commit_copies() { ++self().batches; }
static void wait_for_copies(int pending) {
  Thread& thread = self();
  int kept = 0;
  for (int n = 0; n < thread.copies; ++n) {
    Copy copy = thread.copy[n];
    if (copy.batch >= thread.batches - pending) {
      thread.copy[kept++] = copy;
      continue;
    }
    __builtin_memset(copy.destination, 0, CHUNK);
    __builtin_memmove(copy.destination, copy.source, copy.nbytes);
  }
  thread.copies = kept;
}

// Signals

// A phase is over when no arrival is missing, and all the chunks that were expected have come.
struct alignas(unsigned) Signal {
  unsigned short phase, arrivals, missing;
  short chunks;
};

template <class T> Signal& signal(Pointer<T> p) { return *(Signal*)checked(p, 8, 8); }
template <class T> void start_signal(Pointer<T> p, int arrivals) {
  signal(p) = {0, (unsigned short)arrivals, (unsigned short)arrivals, 0};
}
static void count(Signal& signal, int arrivals = 1, int nbytes = 0) {
  if (arrivals > signal.missing) tw->fail("is a signal with too many arrivals", 0, 0, 1);
  signal.missing -= arrivals, signal.chunks += nbytes / CHUNK;
  if (!signal.missing && !signal.chunks) signal.missing = signal.arrivals, ++signal.phase;
}
template <class T> void expect_bytes(Pointer<T> p, int nbytes) { count(signal(p), 1, nbytes); }
template <class T> void arrive(Pointer<T> p) { count(signal(p)); }
template <class T> void arrive_after_copies(Pointer<T> p) {
  wait_for_copies(-1);
  arrive(p);
}
template <class T> void wait_for_phase(Pointer<T> p, int parity) {
  while ((signal(p).phase & 1) == parity) tw->await_change((unsigned*)&signal(p));
}
template <class T, class U, class V> void copy_bulk(Pointer<T> destination, Pointer<U> source, int nbytes, Pointer<V> p) {
  __builtin_memcpy(checked(destination, nbytes), checked(source, nbytes), nbytes);
  arrive(p);
}
template <class T> void prefetch_bulk(Pointer<T> source, int nbytes) { checked(source, nbytes); }

// Clusters

static Signal cluster_signal;
static long long cluster_of_signal = -1;

static void arrive_at_cluster() {
  if (cluster_of_signal != tw->clusters) {
    cluster_of_signal = tw->clusters;
    cluster_signal = {0, (unsigned short)tw->cluster_threads, (unsigned short)tw->cluster_threads};
  }
  self().cluster_phase = cluster_signal.phase;
  count(cluster_signal);
}
static void wait_for_cluster() {
  while (self().cluster_phase == cluster_signal.phase) tw->await_change((unsigned*)&cluster_signal);
}
template <class T> T* in_block(int rank, T* own) { return (T*)((char*)own + (rank - tw->rank) * TW_MOST_SHARED_BYTES); }
template <class T> void arrive_in_block(int rank, Pointer<T> p) { count(*in_block(rank, &signal(p))); }
template <class T, class U> void send_to_block(int rank, Pointer<T> destination, const T (&values)[4], Pointer<U> p) {
  __builtin_memcpy(in_block(rank, checked(destination, CHUNK)), values, CHUNK);
  count(*in_block(rank, &signal(p)), 0, -CHUNK);
}
template <class T, class U, class V>
void multicast_bulk(Pointer<T> destination, Pointer<U> source, int nbytes, Pointer<V> p, int blocks) {
  for (int rank = 0; rank < blocks; ++rank) {
    __builtin_memcpy(in_block(rank, checked(destination, nbytes)), checked(source, nbytes), nbytes);
    count(*in_block(rank, &signal(p)), 0, -nbytes);
  }
}

// TMA's boxes. `matrix` is where the map's row 0 would be, and the box starts at `row`. A store is made as late as it may be.

template <class T, class U> Box box(TensorMap map, Pointer<T> shared, Pointer<U> matrix, int column, int row) {
  int span = map.box_columns * map.element_bytes, rows = map.box_rows - row;
  int nbytes = min<long long>(map.width - column, map.box_columns) * map.element_bytes;
  char* first = checked(shared, span * map.box_rows, 8 * span);
  if (rows <= 0 || nbytes <= 0) return {map, first, nullptr, 0, 0};
  checked(matrix + ((map.box_rows - 1) * map.stride + column), nbytes);
  return {map, first, checked(matrix + (row * map.stride + column), nbytes), rows, nbytes};
}
static void move_box(Box box, bool is_store) {
  int span = box.map.box_columns * box.map.element_bytes;
  for (int row = 0; row < box.rows; ++row)
    for (int at = 0; at < box.nbytes; at += CHUNK) {
      char* global = box.global + row * box.map.stride * box.map.element_bytes + at;
      int place = row * span + at;
      char* shared = box.shared + (place ^ (place >> 3 & (span - CHUNK)));
      __builtin_memcpy(is_store ? global : shared, is_store ? shared : global, min(CHUNK, box.nbytes - at));
    }
}
template <class T, class U, class V>
void load_box(TensorMap map, Pointer<T> shared, Pointer<U> matrix, int column, int row, Pointer<V> p, int blocks) {
  int nbytes = map.box_rows * map.box_columns * map.element_bytes;
  for (int n = 0; n < blocks; ++n) {
    int rank = blocks > 1 ? n : tw->rank;
    Box loaded = box(map, shared, matrix, column, row);
    __builtin_memset(loaded.shared = in_block(rank, loaded.shared), 0, nbytes);
    move_box(loaded, false);
    count(*in_block(rank, &signal(p)), 0, -nbytes);
  }
}
template <class T, class U> void store_box(TensorMap map, Pointer<T> shared, Pointer<U> matrix, int column, int row) {
  Thread& thread = self();
  if (thread.stores == MOST_STORES) tw->fail("starts too many stores", matrix.origin, matrix.offset, matrix.size);
  thread.store[thread.stores++] = box(map, shared, matrix, column, row);
}
static void wait_for_stores(int pending) {
  Thread& thread = self();
  int done = max(thread.stores - pending, 0);
  for (int n = 0; n < done; ++n) move_box(thread.store[n], true);
  __builtin_memmove(thread.store, thread.store + done, (thread.stores -= done) * sizeof(Box));
}

// Tensor cores

static void pack_f16(unsigned* const (&word)[1], float low, float high) {
  *word[0] = tw_float32_to_float16(low) | (unsigned)tw_float32_to_float16(high) << 16;
}
static void pack_bf16(unsigned* const (&word)[1], float low, float high) {
  *word[0] = tw_float32_to_bfloat16(low) | (unsigned)tw_float32_to_bfloat16(high) << 16;
}
static void subtract_f16(unsigned* const (&word)[1], unsigned a, unsigned b) {
  auto value = tw_float16_to_float32;
  pack_f16(word, value(a) - value(b), value(a >> 16) - value(b >> 16));
}
static void subtract_bf16(unsigned* const (&word)[1], unsigned a, unsigned b) {
  auto value = [](unsigned short x) { return tw_bfloat16_to_float32(x); };
  pack_bf16(word, value(a) - value(b), value(a >> 16) - value(b >> 16));
}
// A digit's top bit asks for its byte's sign in every bit.
static void permute_bytes(unsigned* const (&word)[1], unsigned low, unsigned high, unsigned order) {
  *word[0] = 0;
  for (int n = 0; n < 4; ++n, order >>= 4) {
    signed char byte = (order & 4 ? high : low) >> order % 4 * 8;
    *word[0] |= (unsigned)(unsigned char)(order & 8 ? byte >> 7 : byte) << n * 8;
  }
}
static float from_e4m3(unsigned char code) {
  return (code & 127) == 127 ? __builtin_nanf("") : tw_float16_to_float32((code & 128) << 8 | (code & 127) << 7) * 256;
}
static void to_e4m3(unsigned* const (&code)[1], float x) {
  float size = min(fabsf(x), 448.0f);
  unsigned bits = tw_pun<unsigned>(size), normal = (bits - (120u << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
  *code[0] = x != x ? 127 : tw_pun<unsigned>(x) >> 31 << 7 | (size < 0x1p-6f ? (unsigned)rintf(size * 512) : normal);
}
static void round_to_tf32(unsigned* const (&word)[1], unsigned x) {
  *word[0] = (x >> 23 & 255) == 255 ? x : (x + 0x1000) & ~0x1fffu;
}
static void quick_reciprocal(float* const (&y)[1], float x) { *y[0] = fabsf(x) > 0x1p126f ? 0 * (1 / x) : 1 / x; }
static void quick_exp2(float* const (&y)[1], float x) { *y[0] = x < -126 ? 0 : exp2f(x); }

static void load_matrices(unsigned* const (&words)[4], const char* row, bool transposed) {
  Offers rows = exchange(&row, sizeof row);
  for (int matrix = 0; matrix < 4; ++matrix) {
    *words[matrix] = 0;
    for (int part = 0; part < 2; ++part) {
      int down = tw->lane / 4, along = tw->lane % 4 * 2 + part;
      const unsigned short* elements;
      __builtin_memcpy(&elements, rows[matrix * 8 + (transposed ? along : down)], sizeof elements);
      *words[matrix] |= (unsigned)elements[transposed ? down : along] << 16 * part;
    }
  }
}
template <class T> void load_matrices(unsigned* const (&words)[4], Pointer<T> row) {
  load_matrices(words, checked(row, CHUNK), false);
}
template <class T> void load_matrices_transposed(unsigned* const (&words)[4], Pointer<T> row) {
  load_matrices(words, checked(row, CHUNK), true);
}

// `Entry` is an instruction of the table of matrix instructions, which `emulator_matrix.py` writes out.

struct Place { int row, column; };
struct Holder { int lane, element; };

template <class Entry, class Sum, int N, int L, int R> __attribute__((noinline))
void multiply(Sum* const (&sums)[N], const unsigned (&left)[L], const unsigned (&right)[R]) {
  unsigned words[L + R];
  static_assert(sizeof words <= sizeof Thread::offered[0]);
  __builtin_memcpy(words, left, sizeof left);
  __builtin_memcpy(words + L, right, sizeof right);
  Offers lanes = exchange(words, sizeof words);
  for (int n = 0; n < N; ++n) {
    Place sum = Entry::sum(tw->lane, n);
    for (int k = 0; k < Entry::DEPTH; ++k) {
      Holder a = Entry::left(sum.row, k), b = Entry::right(k, sum.column);
      *sums[n] += Entry::left_value(lanes[a.lane], a.element) * Entry::right_value(lanes[b.lane] + L, b.element);
    }
  }
}

// A chunk of the matrix that a descriptor describes: in lines with a swizzle, or as matrices of 8 rows with none.
template <class T> const unsigned* described(Pointer<T> start, long long layout, int row, int chunk) {
  bool swizzled = layout >> 62;
  long long first = checked(start, CHUNK) - (char*)tw->shared, at = first + row / 8 * (layout >> 32 & 0x3fff) * CHUNK;
  at += (swizzled ? row % 8 * 8 + chunk : row % 8 + chunk * (layout >> 16 & 0x3fff)) * CHUNK;
  if (swizzled) at ^= (at >> 7 & 7) << 4;
  return (const unsigned*)checked(start + (at - first) / (long long)sizeof(T), CHUNK);
}

// Adds a row of the left factor, as two chunks, times a column of the right one. If that is `transposed`, each of its
// lines holds neighbouring columns, and the descriptor's first step leads to the next such columns.
template <class Entry, class Sum, class T>
void add_products(Sum& sum, const unsigned* const (&left)[2], Pointer<T> right, long long layout, int column, bool transposed) {
  constexpr int ELEMENTS = CHUNK / sizeof(T);
  if (transposed) right = right + column / (8 * ELEMENTS) * (layout >> 16 & 0x3fff) * ELEMENTS;
  for (int chunk = 0; chunk < 2; ++chunk) {
    const unsigned* b = transposed ? nullptr : described(right, layout, column, chunk);
    for (int k = 0; k < ELEMENTS; ++k) {
      if (transposed) b = described(right, layout, chunk * ELEMENTS + k, column / ELEMENTS % 8);
      sum += Entry::left_value(left[chunk], k) * Entry::right_value(b, transposed ? column % ELEMENTS : k);
    }
  }
}

template <class Entry, class Sum, int N, class T> __attribute__((noinline))
void group_multiply(Sum* const (&sums)[N], Pointer<T> right, int right_chunks, long long columns, int transposed, int adds,
                    Pointer<T> left, int left_chunks, long long rows) {
  left = left + left_chunks * (CHUNK / sizeof(T)), right = right + right_chunks * (CHUNK / sizeof(T));
  for (int n = 0; n < N; ++n) {
    Place sum = Entry::sum(tw->thread.x % Entry::LANES, n);
    if (!adds) *sums[n] = 0;
    add_products<Entry>(*sums[n], {described(left, rows, sum.row, 0), described(left, rows, sum.row, 1)}, right, columns,
                        sum.column, transposed);
  }
}

// With the left factor in registers. Four lanes side by side hold a word each of the two chunks of two rows.
template <class Entry, class Sum, int N, class T> __attribute__((noinline))
void group_multiply(Sum* const (&sums)[N], Pointer<T> right, int right_chunks, long long columns, int transposed, int adds,
                    const unsigned (&left)[4]) {
  right = right + right_chunks * (CHUNK / sizeof(T));
  Offers lanes = exchange(left, sizeof left);
  unsigned chunks[4][4];
  for (int n = 0; n < 16; ++n) chunks[n / 4][n % 4] = lanes[tw->lane / 4 * 4 + n % 4][n / 4];
  for (int n = 0; n < N; ++n) {
    Place sum = Entry::sum(tw->thread.x % Entry::LANES, n);
    int half = sum.row / 8 % 2;
    if (!adds) *sums[n] = 0;
    add_products<Entry>(*sums[n], {chunks[half], chunks[2 + half]}, right, columns, sum.column, transposed);
  }
}

}  // namespace tw_ptx
