// Enough of CUDA to run the scheduled kernels on the CPU: a fiber for each thread of a block, and a
// real thread for each block of a cluster. A misaligned vector traps, as it would on the GPU. Each warp
// runs as far ahead as barriers let it, in either order, so a missing barrier tends to change a result.
#define _GLIBCXX_BITS_SPECFUN_H  // Bessel functions and their kin would be a third of each compile.
#include <assert.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <stdio.h>
#include <string.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __shared__ static thread_local
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __trap abort

struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(8) uint2 { unsigned x, y; };
struct Index { unsigned x; };

// emulator.cc defines these. It is compiled once, and with optimisation.
extern __thread Index threadIdx, blockIdx, blockDim;
void __syncthreads();
void meet_warp();
uint64_t exchange_bits(uint64_t bits, unsigned lane);
void run_grid(void (*body)(void**), void** parameters, int64_t grid, int64_t block, int64_t size);
namespace tto {
void cluster_wait();
void* address_in_block(void* local, unsigned rank);
}  // namespace tto

template <class T> static T exchange(T value, unsigned lane) {
  union { uint64_t bits; T value; } both = {};
  static_assert(sizeof both == 8);
  both.value = value;
  both.bits = exchange_bits(both.bits, lane);
  return both.value;
}

template <class T> static T __shfl_xor_sync(unsigned, T v, unsigned mask) { return exchange(v, threadIdx.x % 32 ^ mask); }
template <class T> static T __shfl_up_sync(unsigned, T v, unsigned by) {
  return exchange(v, threadIdx.x % 32 - (threadIdx.x % 32 >= by ? by : 0));
}
template <class T> static T __shfl_sync(unsigned, T v, unsigned lane, unsigned width = 32) {
  return exchange(v, threadIdx.x % 32 / width * width + lane % width);
}
template <class T, class U> static T atomicAdd(T* target, U value) { T old = *target; *target += value; return old; }
template <class T> static T atomicCAS(T* target, T seen, T next) { T old = *target; if (old == seen) *target = next; return old; }
static unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
static void __nanosleep(unsigned) { abort(); }  // Blocks run in order, so none has to wait.
static double __longlong_as_double(int64_t bits) { double value; memcpy(&value, &bits, 8); return value; }
static float rsqrtf(float x) { return 1 / sqrtf(x); }
static double rsqrt(double x) { return 1 / sqrt(x); }

namespace tto {
static void cluster_start() {}
static void cluster_arrive() {}
template <class T> static T* in_block(T* local, unsigned rank) { return (T*)address_in_block(local, rank); }
}  // namespace tto

template <auto Kernel> struct Entry;
template <class... P, void (*Kernel)(P...)>
struct Entry<Kernel> {
  static void body(void** parameters) {
    struct Call { Call(P... values) { Kernel(values...); } };
    Call{*(P*)*parameters++...};
  }
};
