// The instructions of tensor_cores.cuh, as the PTX manual defines them.
namespace tto {

static uint32_t bytes(uint32_t a, uint32_t b, uint32_t picks) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= ((uint64_t(b) << 32 | a) >> 8 * (picks >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

static uint32_t and_xor(uint32_t word, uint32_t kept, uint32_t flipped) { return (word & kept) ^ flipped; }

template <class Half> static uint32_t pair_fma(uint32_t a, uint32_t b, uint32_t c) {
  float values[2];
  for (int i = 0; i < 2; ++i) values[i] = fmaf(Half::get(&a, i), Half::get(&b, i), Half::get(&c, i));
  Vector<uint16_t, 2> pair;
  Half::put(pair, values, 1);
  return pair.words[0];
}

template <class Half>
static void mma(float* sums, uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0, uint32_t b1) {
  static thread_local float a[32][16][16], b[32][16][8];
  const unsigned warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 2; ++i) {
    const int k = 2 * t + i;
    a[warp][g][k] = Half::get(&a0, i), a[warp][g + 8][k] = Half::get(&a1, i), b[warp][k][g] = Half::get(&b0, i);
    a[warp][g][k + 8] = Half::get(&a2, i), a[warp][g + 8][k + 8] = Half::get(&a3, i), b[warp][k + 8][g] = Half::get(&b1, i);
  }
  meet_warp();
  for (int i = 0; i < 4; ++i)
    for (int k = 0; k < 16; ++k) sums[i] += a[warp][g + i / 2 * 8][k] * b[warp][k][2 * t + i % 2];
  meet_warp();
}

}  // namespace tto
