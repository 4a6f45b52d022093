// The built-ins of CUDA and HIP that our kernels use, for the host. It includes nothing, to compile quickly.
#define TW_EMULATED
#define TW_EXPORT extern "C" __attribute__((visibility("default")))
#define TW_INLINE inline __attribute__((always_inline))

constexpr int TW_MOST_BLOCKS = 8, TW_MOST_THREADS = 4096, TW_MOST_SHARED_BYTES = 256 << 10;  // of a cluster, and a block

struct tw_dim3 { unsigned x, y, z; };
struct tw_argument { long long word, nbytes; };

// What a kernel sees of the scheduler.
struct tw_machine {
  tw_dim3 thread, block;
  int lane, warp_size;
  unsigned char* shared;
  long long shared_bytes;
  void (*barrier)();
  unsigned (*shuffle)(unsigned value, int source);
  void (*fail)(const char* problem, int origin, long long index, long long size);
  void (*await_change)(const unsigned* word);
  int rank, number, cluster_threads;  // the block's place in its cluster, and the thread's
  long long clusters;  // how many have started
};
static tw_machine* tw;

#define __global__
#define __device__
#define __restrict__
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __shared__ static
#define __align__(n) __attribute__((aligned(n)))
#define threadIdx (tw->thread)
#define blockIdx (tw->block)

// Memory

// `origin` is the number of an argument, counted from one, or zero for an array of the kernel's own.
template <class T> struct Pointer {
  T* base;
  long long size, offset;
  int origin;
  TW_INLINE T& operator[](long long index) const {
    index += offset;
    if (__builtin_expect((unsigned long long)index >= (unsigned long long)size, 0)) {
      tw->fail("is out of bounds", origin, index, size);
      __builtin_unreachable();
    }
    return base[index];
  }
  TW_INLINE Pointer operator+(long long index) const { return {base, size, offset + index, origin}; }
};

template <class T, int N> struct Array {
  T elements[N];
  TW_INLINE Pointer<T> operator+(long long index) { return {elements, N, index, 0}; }
  TW_INLINE T& operator[](long long index) { return (*this + 0)[index]; }
};

TW_INLINE Pointer<unsigned char> tw_dynamic_shared() { return {tw->shared, tw->shared_bytes, 0, 0}; }

template <class T, class U> TW_INLINE Pointer<T> tw_alias(Pointer<U> p) {
  // The parent's whole range stays within reach, cut to elements of the new type.
  long long size = sizeof(T), before = p.offset * (long long)sizeof(U) / size;
  T* first = (T*)(p.base + p.offset) - before;
  return {first, ((char*)(p.base + p.size) - (char*)first) / size, before, p.origin};
}

template <class T, int N> struct Vector { T lane[N]; };

template <int N, class T> TW_INLINE T* tw_wide(Pointer<T> p) {
  p[N - 1];
  if ((unsigned long long)&p[0] % (N * sizeof(T))) tw->fail("is misaligned for a vector", p.origin, p.offset, p.size);
  return &p[0];
}
template <int N, class T> TW_INLINE Vector<T, N> tw_load(Pointer<T> p) { return *(Vector<T, N>*)tw_wide<N>(p); }
template <int N, class T> TW_INLINE void tw_store(Pointer<T> p, Vector<T, N> v) { *(Vector<T, N>*)tw_wide<N>(p) = v; }

template <class T, class U> TW_INLINE T tw_pun(U value) {
  T result;
  __builtin_memcpy(&result, &value, sizeof(T));
  return result;
}

// Threads. They switch only at barriers and shuffles, so everything between is atomic.

TW_INLINE void __syncthreads() { tw->barrier(); }
template <class T> TW_INLINE T atomicAdd(Pointer<T> p, T amount) {
  T old = p[0];
  p[0] = old + amount;
  return old;
}
template <class T> T __shfl(T value, int lane) {
  return tw_pun<T>(tw->shuffle(tw_pun<unsigned>(value), lane & (tw->warp_size - 1)));
}
template <class T> T __shfl_xor(T value, int mask) {
  return __shfl(value, (tw->lane ^ mask) < tw->warp_size ? tw->lane ^ mask : tw->lane);
}
#define __shfl_sync(members, ...) __shfl(__VA_ARGS__)
#define __shfl_xor_sync(members, ...) __shfl_xor(__VA_ARGS__)

// Arithmetic

#define TW_UNARY(name) extern "C" double name(double) noexcept; extern "C" float name##f(float) noexcept;
#define TW_BINARY(name) extern "C" double name(double, double) noexcept; extern "C" float name##f(float, float) noexcept;
TW_UNARY(exp) TW_UNARY(exp2) TW_UNARY(expm1) TW_UNARY(log) TW_UNARY(log2) TW_UNARY(log10) TW_UNARY(log1p)
TW_UNARY(sin) TW_UNARY(cos) TW_UNARY(tan) TW_UNARY(asin) TW_UNARY(acos) TW_UNARY(atan) TW_UNARY(sqrt) TW_UNARY(erf)
TW_UNARY(sinh) TW_UNARY(cosh) TW_UNARY(tanh) TW_UNARY(asinh) TW_UNARY(acosh) TW_UNARY(atanh)
TW_UNARY(floor) TW_UNARY(ceil) TW_UNARY(trunc) TW_UNARY(rint) TW_UNARY(round) TW_UNARY(fabs)
TW_BINARY(pow) TW_BINARY(atan2) TW_BINARY(fmod) TW_BINARY(copysign)
extern "C" double fma(double, double, double) noexcept; extern "C" float fmaf(float, float, float) noexcept;
#define __expf expf
#define __logf logf
#define __popc __builtin_popcount
#define __popcll __builtin_popcountll
template <class Word, class Sum> inline Word __dp4a(Word a, Word b, Sum start) {
  unsigned sum = start;
  for (int left = 0; left < 32; left += 8) sum += (Word(unsigned(a) << left) >> 24) * (Word(unsigned(b) << left) >> 24);
  return sum;
}
template <class T> TW_INLINE T min(T a, T b) { return a < b ? a : b; }
template <class T> TW_INLINE T max(T a, T b) { return a > b ? a : b; }

TW_INLINE float tw_bfloat16_to_float32(unsigned short x) { return tw_pun<float>((unsigned)x << 16); }
TW_INLINE unsigned short tw_float32_to_bfloat16(float x) {
  unsigned bits = tw_pun<unsigned>(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
static float tw_float16_to_float32(unsigned short x) {
  unsigned exponent = x >> 10 & 31, fraction = x & 1023;
  float magnitude = exponent ? tw_pun<float>((exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13)
                             : fraction * 0x1p-24f;
  return x >> 15 ? -magnitude : magnitude;
}
static unsigned short tw_float32_to_float16(float x) {
  unsigned sign = tw_pun<unsigned>(x) >> 16 & 0x8000, bits = tw_pun<unsigned>(x) & 0x7fffffff;
  if (x != x) return 0x7fff;
  if (bits >= 143u << 23) return sign | 0x7c00;
  if (bits < 113u << 23) return sign | (unsigned)rintf(fabsf(x) * 0x1p24f);
  return sign | (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
}

// Entry: a kernel's arguments are unpacked by the types of its parameters.

template <class T> struct tw_unpack {
  static TW_INLINE T from(const tw_argument* arguments, int n) { return tw_pun<T>(arguments[n].word); }
};
template <class T> struct tw_unpack<Pointer<T>> {
  static TW_INLINE Pointer<T> from(const tw_argument* arguments, int n) {
    return {(T*)arguments[n].word, arguments[n].nbytes / (long long)sizeof(T), 0, n + 1};
  }
};
template <class... T> TW_INLINE void tw_enter(void (*kernel)(T...), const tw_argument* arguments) {
  struct Call {
    TW_INLINE Call(void (*kernel)(T...), T... values) { kernel(values...); }
  };
  int n = 0;
  Call{kernel, tw_unpack<T>::from(arguments, n++)...};  // braces evaluate from left to right
}
#define TW_ENTRY(kernel) \
  TW_EXPORT __attribute__((flatten)) void kernel##_entry(tw_machine* machine, const tw_argument* arguments) { \
    tw = machine; \
    tw_enter(kernel, arguments); \
  }
