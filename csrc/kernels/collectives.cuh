// Reductions and scans across threads. Each combines in a fixed order, so a result has the same
// bits on every run. Every thread of a block must make the same calls.
//
// `threads` is how many neighbouring threads share a row: a power of two up to 32 (up to 64 for
// a reduction), or the whole block. `Id` gives each use in a kernel its own shared memory.
#pragma once

#include "memory.cuh"

namespace tto {

constexpr unsigned kWholeWarp = 0xffffffffu;

template <class Op, class T>
TTO_FUNCTION T warp_reduce(T value, unsigned threads) {
#pragma unroll
  for (unsigned distance = 16; distance; distance /= 2)
    if (distance < threads) value = Op()(value, __shfl_xor_sync(kWholeWarp, value, distance));
  return value;
}

template <class Op, class T>
TTO_FUNCTION T whole_warp_reduce(Op, T value) { return warp_reduce<Op>(value, 32); }

#if __CUDA_ARCH__ >= 800
// One instruction in place of five shuffles, on integers that are ordered as the floats are.
TTO_FUNCTION float whole_warp_reduce(Max, float value) {
  const auto flipped = [](int bits) { return bits ^ (bits >> 31 & INT_MAX); };
  return tto_float(flipped(__reduce_max_sync(kWholeWarp, value != value ? INT_MAX : flipped(tto_bits(value)))));
}
#endif

// Every thread gets its row's total. `InLoop` when this call may run again.
template <class Op, int Id, bool InLoop, class T>
TTO_FUNCTION T row_reduce(T value, T neutral, unsigned threads) {
  __shared__ T totals[32];
  if (threads <= 32) return warp_reduce<Op>(value, threads);
  value = whole_warp_reduce(Op(), value);
  const unsigned lane = threadIdx.x % 32;
  if (InLoop) __syncthreads();
  if (lane == 0) totals[threadIdx.x / 32] = value;
  __syncthreads();
  if (threads > 256) return whole_warp_reduce(Op(), lane < threads / 32 ? totals[lane] : neutral);
  if (threads == 64) return Op()(totals[threadIdx.x / 64 * 2], totals[threadIdx.x / 64 * 2 + 1]);
  value = totals[0];  // A few independent reads finish sooner than a chain of shuffles.
#pragma unroll
  for (unsigned warp = 1; warp < 8; ++warp) value = Op()(value, warp < threads / 32 ? totals[warp] : neutral);
  return value;
}

// Threads whose numbers are equal modulo `width` share a total. The first `width` get it, or `All`.
template <class Op, bool All, class T>
TTO_FUNCTION T column_reduce(T value, unsigned width) {
  __shared__ T parts[256];
#pragma unroll
  for (unsigned distance = 16; distance; distance /= 2)
    if (distance >= width) value = Op()(value, __shfl_xor_sync(kWholeWarp, value, distance));
  if (width == blockDim.x) return value;
  __syncthreads();
  parts[threadIdx.x] = value;
  __syncthreads();
  const unsigned step = width < 32 ? 32 : width;
  if (All) value = parts[threadIdx.x & (step - 1)];
  if (!All && threadIdx.x >= width) return value;
#pragma unroll  // Written out, the reads need not wait for each other.
  for (unsigned part = 1; part < 8; ++part)
    if (part * step < blockDim.x) value = Op()(value, parts[(threadIdx.x & (step - 1)) + part * step]);
  return value;
}

#if __CUDA_ARCH__ >= 900
TTO_FUNCTION void cluster_start() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
TTO_FUNCTION void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }
TTO_FUNCTION void cluster_arrive() { asm volatile("barrier.cluster.arrive.aligned;" ::: "memory"); }

template <class T>
TTO_FUNCTION T* in_block(T* local, unsigned rank) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(local) : "r"(rank));
  return local;
}
#endif

#if __CUDA_ARCH__ >= 900 || !defined(__CUDA_ARCH__)
// A cluster has up to 8 blocks, and has called cluster_start. Each block writes its total to all the
// others, so none reads remote memory and any may leave after its last barrier.
template <int Id, class T>
TTO_FUNCTION T* cluster_totals() {
  __shared__ T totals[8];
  return totals;
}

template <int Id, bool First, class T>
TTO_FUNCTION void cluster_send(T total, unsigned blocks, unsigned rank) {
  if (First) cluster_wait();  // Every block is running, so its shared memory exists.
  if (threadIdx.x < blocks) *in_block(cluster_totals<Id, T>() + rank, threadIdx.x) = total;
}

TTO_FUNCTION void cluster_barrier() {
  cluster_arrive();
  cluster_wait();
}

// After a barrier, each 8 neighbouring threads have the blocks' totals between them.
template <int Id, class T>
TTO_FUNCTION T cluster_receive(T neutral, unsigned blocks) {
  return threadIdx.x % 8 < blocks ? cluster_totals<Id, T>()[threadIdx.x % 8] : neutral;
}

// Every thread gets the cluster's total.
template <class Op, int Id, bool First, class T>
TTO_FUNCTION T cluster_reduce(T value, T neutral, unsigned blocks, unsigned rank) {
  cluster_send<Id, First>(row_reduce<Op, Id, false>(value, neutral, blockDim.x), blocks, rank);
  cluster_barrier();
  return warp_reduce<Op>(cluster_receive<Id>(neutral, blocks), 8);
}
#endif

// Combines what comes before this thread among `width` of a warp. `total` gets all of them.
template <class Op, class T>
TTO_FUNCTION T warp_prefix(T* total, T value, T neutral, unsigned width) {
  const unsigned lane = threadIdx.x & (width - 1);
#pragma unroll
  for (unsigned distance = 1; distance < 32; distance *= 2) {
    if (distance >= width) break;
    const T earlier = __shfl_up_sync(kWholeWarp, value, distance);
    if (lane >= distance) value = Op()(earlier, value);
  }
  *total = __shfl_sync(kWholeWarp, value, width - 1, width);
  value = __shfl_up_sync(kWholeWarp, value, 1);
  return lane ? value : neutral;
}

// The same for a value that each warp of a row has.
template <class Op, class T>
TTO_FUNCTION T block_prefix(T* total, T value, T neutral, unsigned threads) {
  __shared__ T totals[32];
  *total = value;
  if (threads <= 32) return neutral;
  const unsigned lane = threadIdx.x % 32;
  __syncthreads();
  if (lane == 0) totals[threadIdx.x / 32] = value;
  __syncthreads();
  const T before = warp_prefix<Op>(total, lane < threads / 32 ? totals[lane] : neutral, neutral, 32);
  return __shfl_sync(kWholeWarp, before, threadIdx.x / 32);
}

// The same among threads whose numbers are equal modulo `width`.
template <class Op, class T>
TTO_FUNCTION T column_prefix(T* total, T value, T neutral, unsigned width) {
  __shared__ T parts[256];
  *total = value;
  if (width == blockDim.x) return neutral;
  const unsigned lane = threadIdx.x % 32, step = width < 32 ? 32 : width;
  for (unsigned distance = width; distance < 32; distance *= 2) {
    const T earlier = __shfl_up_sync(kWholeWarp, value, distance);
    if (lane >= distance) value = Op()(earlier, value);
  }
  const T in_warp = __shfl_up_sync(kWholeWarp, value, width % 32);
  __syncthreads();
  parts[threadIdx.x] = value;
  __syncthreads();
  T all = neutral, before = neutral;
  for (unsigned i = step - width + (threadIdx.x & (width - 1)); i < blockDim.x; i += step) {
    if ((i ^ threadIdx.x) < step) before = all;
    all = Op()(all, parts[i]);
  }
  *total = all;
  return lane >= width ? Op()(before, in_warp) : before;
}

// Numbers the blocks in the order that they start, so a block waits only for ones that are running.
TTO_FUNCTION unsigned take_ticket(uint64_t* counter) {
  __shared__ unsigned ticket;
  if (threadIdx.x == 0) ticket = atomicAdd(reinterpret_cast<unsigned*>(counter), 1u);
  __syncthreads();
  return ticket;
}

// A value passed between blocks through zeroed memory. Each 64-bit word holds 32 of its bits and a
// flag, so that the two arrive together with no fence.
template <class T>
union Message {
  static constexpr int kWords = sizeof(T) / 4;
  T value;
  uint32_t halves[kWords];

  TTO_FUNCTION void send(volatile uint64_t* cell, T value) {
    const Message message = {value};
    for (int i = 0; i < kWords; ++i) cell[i] = uint64_t(1) << 32 | message.halves[i];
  }

  TTO_FUNCTION T receive(volatile uint64_t* cell) {
    Message message;
    for (int i = 0; i < kWords; ++i) {
      uint64_t word;
      while (!((word = cell[i]) >> 32)) __nanosleep(20);
      message.halves[i] = uint32_t(word);
    }
    return message.value;
  }
};

// Combines the totals of a row's tiles before this one, in one pass over the data.
//
// Tiles form runs of blockDim.x. A tile reads the totals of those before it in its run, one for
// each thread, and the prefix that the previous run's last tile left. The usual look-back stops at
// whichever prefix is ready, which makes float sums differ between runs; this does not.
// `cells` has two Messages for each tile of the row.
template <class Op, class T>
TTO_FUNCTION T tile_prefix(uint64_t* cells, unsigned tile, T total, T neutral) {
  typedef Message<T> M;
  const auto cell = [&](unsigned t, int which) { return cells + (uint64_t(t) * 2 + which) * M::kWords; };
  const unsigned place = tile % blockDim.x, first = tile - place;
  if (threadIdx.x == 0) M::send(cell(tile, 0), total);
  T part = neutral;
  if (threadIdx.x == 0 && first) part = M::receive(cell(first - 1, 1));
  else if (threadIdx.x && threadIdx.x <= place) part = M::receive(cell(first + threadIdx.x - 1, 0));
  T in_warp, before;  // Prefixes, unlike row_reduce, keep the tiles in order.
  warp_prefix<Op>(&in_warp, part, neutral, 32);
  block_prefix<Op>(&before, in_warp, neutral, blockDim.x);
  if (threadIdx.x == 0 && place == blockDim.x - 1) M::send(cell(tile, 1), Op()(before, total));
  return before;
}

}  // namespace tto
