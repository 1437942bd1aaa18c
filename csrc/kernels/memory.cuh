// Vector loads and stores, checked indices and atomics for the scheduled kernels.
#pragma once

#define TTO_FUNCTION static __device__ __forceinline__
#include "numerics.h"

namespace tto {

template <int Bytes> struct Word { typedef uint4 type; };
template <> struct Word<8> { typedef uint2 type; };
template <> struct Word<4> { typedef uint32_t type; };
template <> struct Word<2> { typedef uint16_t type; };
template <> struct Word<1> { typedef uint8_t type; };

// N elements that move in the widest accesses that fit them.
template <class T, int N>
union Vector {
  typedef typename Word<sizeof(T) * N>::type Piece;
  static constexpr int kPieces = sizeof(T) * N / sizeof(Piece);
  static constexpr int kWords = (sizeof(T) * N + 3) / 4;
  uint32_t words[kWords];
  Piece pieces[kPieces];
  T elements[N];
};

// A format converts between a vector's bits and the values that arithmetic uses.
template <class T>
struct Plain {
  TTO_FUNCTION T get(const uint32_t* words, int i) {
    union { uint32_t words[2]; T elements[8 / sizeof(T)]; } both = {};
    both.words[0] = words[i * sizeof(T) / 4] >> i * sizeof(T) % 4 * 8;
    if (sizeof(T) == 8) both.words[1] = words[2 * i + 1];
    return both.elements[0];
  }
  template <int N> TTO_FUNCTION void put(Vector<T, N>& v, const T* values, int i) { v.elements[i] = values[i]; }
};

struct bfloat16 {
  TTO_FUNCTION float get(const uint32_t* words, int i) {
    return tto_float(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
  }
  template <int N> TTO_FUNCTION void put(Vector<uint16_t, N>& v, const float* values, int i) {
    if (i % 2) v.words[i / 2] = tto_pair_bfloat16(values[i - 1], values[i]);
  }
};

struct float16 {
  TTO_FUNCTION float get(const uint32_t* words, int i) { return tto_from_float16(words[i / 2] >> i % 2 * 16); }
  template <int N> TTO_FUNCTION void put(Vector<uint16_t, N>& v, const float* values, int i) {
    if (i % 2) v.words[i / 2] = tto_pair_float16(values[i - 1], values[i]);
  }
};

// Loads the vector at `from` if `active`. With Clipped, only its lanes in [low, high) may be read.
// Nothing is decoded here, so a thread's next load need not wait for this one.
template <int N, bool Clipped, class T, class Index>
TTO_FUNCTION void load(uint32_t* words, const T* from, bool active, Index low, Index high) {
  typedef Vector<T, N> V;
  V v = {};
  if (active && (!Clipped || (low <= 0 && high >= N))) {
#pragma unroll
    for (int i = 0; i < V::kPieces; ++i) v.pieces[i] = reinterpret_cast<const typename V::Piece*>(from)[i];
  } else if (Clipped && active) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (i < low || i >= high) continue;
      if constexpr (sizeof(T) < 4) v.words[i * sizeof(T) / 4] |= uint32_t(typename Word<sizeof(T)>::type(from[i])) << i * sizeof(T) % 4 * 8;
      else v.elements[i] = from[i];
    }
  }
#pragma unroll
  for (int i = 0; i < V::kWords; ++i) words[i] = v.words[i];
}

// Starts to bring memory into the L2 cache. Unlike an early load, that takes no register.
template <class T>
TTO_FUNCTION void prefetch(const T* from, bool active) {
#ifdef __CUDA_ARCH__
  if (active) asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
#endif
}

// Hides from the compiler that loaded words are unchanged, so it decodes them again and need not keep a
// register for each value. The grid has one axis, so this changes no bit, but ptxas cannot know that.
template <int Words>
TTO_FUNCTION void keep_packed(uint32_t* words) {
#ifdef __CUDA_ARCH__
#pragma unroll
  for (int i = 0; i < Words; ++i) asm volatile("xor.b32 %0, %0, %1;" : "+r"(words[i]) : "r"(blockIdx.y));
#endif
}

template <class Format, int N, bool Clipped, class Value, class T, class Index>
TTO_FUNCTION void store(const Value* values, T* to, bool active, Index low, Index high) {
  typedef Vector<T, N> V;
  V v;
#pragma unroll
  for (int i = 0; i < N; ++i) Format::put(v, values, i);
  if (active && (!Clipped || (low <= 0 && high >= N))) {
#pragma unroll
    for (int i = 0; i < V::kPieces; ++i) reinterpret_cast<typename V::Piece*>(to)[i] = v.pieces[i];
  } else if (Clipped && active) {
#pragma unroll
    for (int i = 0; i < N; ++i)
      if (i >= low && i < high) to[i] = v.elements[i];
  }
}

// As in torch, a bad index from data is a device-side assertion: nothing may wait for the host.
static __device__ __noinline__ void index_out_of_bounds() { assert(!"an index is out of bounds"); __trap(); }

// The operations that reductions, scans and scatters combine with.
#define TTO_COMBINER(name, expression) \
  struct name { template <class T> __device__ __forceinline__ T operator()(T a, T b) const { return expression; } }
TTO_COMBINER(Add, a + b);
TTO_COMBINER(Mul, a * b);
TTO_COMBINER(Compose, tto_compose(a, b));  // only in order, so only for scans
TTO_COMBINER(Fmax, a > b || b != b ? a : b);
TTO_COMBINER(Fmin, a < b || b != b ? a : b);
TTO_COMBINER(Max, a > b || a != a ? a : b);
TTO_COMBINER(Min, a < b || a != a ? a : b);
template <> __device__ __forceinline__ float Max::operator()(float a, float b) const { return tto_maxf(a, b); }
template <> __device__ __forceinline__ float Min::operator()(float a, float b) const { return tto_minf(a, b); }

template <class Op, class T>
TTO_FUNCTION void atomically(Op op, T* target, T value) {
  union Cell { T value; unsigned narrow; unsigned long long wide; } seen = {}, next = {}, before = {};
  seen.value = *target;
  do {
    before = seen;
    next.value = op(seen.value, value);
    if (sizeof(T) == 4) seen.narrow = atomicCAS(reinterpret_cast<unsigned*>(target), before.narrow, next.narrow);
    else seen.wide = atomicCAS(reinterpret_cast<unsigned long long*>(target), before.wide, next.wide);
  } while (sizeof(T) == 4 ? seen.narrow != before.narrow : seen.wide != before.wide);
}

TTO_FUNCTION void atomically(Add, float* target, float value) { atomicAdd(target, value); }
TTO_FUNCTION void atomically(Add, double* target, double value) { atomicAdd(target, value); }
TTO_FUNCTION void atomically(Add, int* target, int value) { atomicAdd(target, value); }
TTO_FUNCTION void atomically(Add, unsigned* target, unsigned value) { atomicAdd(target, value); }
TTO_FUNCTION void atomically(Add, int64_t* target, int64_t value) {
  atomicAdd(reinterpret_cast<unsigned long long*>(target), value);
}

template <class Op, class T>
TTO_FUNCTION void combine_into(T* target, T value) { atomically(Op(), target, value); }

}  // namespace tto
