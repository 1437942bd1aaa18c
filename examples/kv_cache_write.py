"""Writes new tokens into a view of a KV cache, wherever it lies, and allocates nothing.

Both tensors are `strided`, so `cache[layer, 0]` and a slice of a fused QKV projection go in as they
are. A position outside the cache, such as -1 for padding, is skipped.
"""

import torch

import torch_tvm_ops as tto

SOURCE = """
template <typename T>
__global__ void write_cache(T* cache, const T* tokens, const int64_t* positions, int64_t capacity,
                            int heads, int depth, int64_t cache_b, int64_t cache_p, int64_t cache_h,
                            int64_t token_b, int64_t token_h) {
  const int64_t sequence = blockIdx.x, position = positions[sequence];
  if (position < 0 || position >= capacity) return;
  for (int head = threadIdx.y; head < heads; head += blockDim.y) {
    T* to = cache + sequence * cache_b + position * cache_p + head * cache_h;
    const T* from = tokens + sequence * token_b + head * token_h;
    for (int i = threadIdx.x; i < depth; i += blockDim.x) to[i] = from[i];
  }
}
"""

write_cache = tto.cuda_op(
    "examples::write_cache",
    SOURCE,
    signature="(cache: strided[T[b, p, h, d]], tokens: strided[T[b, h, d]], positions: int64[b]) -> None",
    mutates_args=("cache",),
    requires=("stride(cache, 3) == 1", "stride(tokens, 2) == 1"),
    args=(
        *("cache", "tokens", "positions", "p", "h", "d"),
        *(
            "stride(cache, 0)",
            "stride(cache, 1)",
            "stride(cache, 2)",
            "stride(tokens, 0)",
            "stride(tokens, 1)",
        ),
    ),
    grid="b",
    block=(64, "min(h, 8)"),
)

if __name__ == "__main__":
    cache = torch.zeros(
        2, 4, 8, 128, 64, device="cuda", dtype=torch.float16
    )  # (k or v, batch, head, position, depth)
    qkv = torch.randn(4, 3, 8, 64, device="cuda", dtype=torch.float16)
    write_cache(cache[0].transpose(1, 2), qkv[:, 1], torch.tensor([0, 5, -1, 127], device="cuda"))
    print(cache[0, :, 0].abs().sum(-1).nonzero())
