template <typename T>
struct alignas(16) Pack {
  T values[8];
};

__device__ float warp_sum(float value) {
  for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(0xffffffff, value, distance);
  return value;
}

template <typename T>
__global__ void __launch_bounds__(THREADS)
residual_rms_norm(const Pack<T>* x, Pack<T>* residual, const Pack<T>* weight, const Pack<T>* bias,
                  float eps, Pack<T>* out, int d) {
  __shared__ float sums[32];
  const int packs = d / 8;
  const int64_t row = int64_t(blockIdx.x) * packs;
  Pack<T> held[PACKS];
  float squares = 0;
#pragma unroll
  for (int k = 0; k < PACKS; ++k) {
    const int column = k * THREADS + threadIdx.x;
    if (column >= packs) continue;
    const Pack<T> update = x[row + column], old = residual[row + column];
    const Pack<T> shift = bias ? bias[column] : Pack<T>{};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      held[k].values[i] = T(float(old.values[i]) + float(update.values[i]) + float(shift.values[i]));
      squares += float(held[k].values[i]) * float(held[k].values[i]);
    }
    residual[row + column] = held[k];
  }

  squares = warp_sum(squares);
  if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = squares;
  __syncthreads();
  const float scale = rsqrtf(warp_sum(threadIdx.x % 32 < THREADS / 32 ? sums[threadIdx.x % 32] : 0) / d + eps);

#pragma unroll
  for (int k = 0; k < PACKS; ++k) {
    const int column = k * THREADS + threadIdx.x;
    if (column >= packs) continue;
    const Pack<T> gain = weight[column];
#pragma unroll
    for (int i = 0; i < 8; ++i) held[k].values[i] = T(float(held[k].values[i]) * scale * float(gain.values[i]));
    out[row + column] = held[k];
  }
}
