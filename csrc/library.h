/* Included once by the generated host code of each op library. */
#include "reals.h"

#define TTO_EXPORT __attribute__((visibility("default")))
#define TTO_TRY(status) if (status) return -1
#define TTO_DATA(operand) \
  (args[operand].type_index == kTVMFFINone ? 0 : ((DLTensor*)args[operand].v_ptr)->data)

TTO_EXPORT const int tto_abi_version = TTO_ABI_VERSION;
TTO_EXPORT TtoServices tto_services;

static inline int tto_fail(const char* kind, const char* message) {
  TVMFFIErrorSetRaisedFromCStr(kind, message);
  return -1;
}

static inline int tto_refuse(const char* format, int64_t value) {
  char message[1024];
  __builtin_snprintf(message, sizeof message, format, (long long)value);
  return tto_fail("ValueError", message);
}

/* Every op has a tensor argument, and all of them are on one device. */
static inline DLDevice tto_device(const TVMFFIAny* args) {
  while (args->type_index != kTVMFFIDLTensorPtr) ++args;
  return ((DLTensor*)args->v_ptr)->device;
}

static inline int64_t tto_add(TtoCall* call, int64_t a, int64_t b) {
  call->fault |= __builtin_add_overflow(a, b, &a);
  return a;
}

static inline int64_t tto_sub(TtoCall* call, int64_t a, int64_t b) {
  call->fault |= __builtin_sub_overflow(a, b, &a);
  return a;
}

static inline int64_t tto_mul(TtoCall* call, int64_t a, int64_t b) {
  call->fault |= __builtin_mul_overflow(a, b, &a);
  return a;
}

static inline int64_t tto_floordiv(TtoCall* call, int64_t a, int64_t b) {
  if (b == 0 || (b == -1 && a == INT64_MIN)) return call->fault = 1;
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

static inline int64_t tto_mod(TtoCall* call, int64_t a, int64_t b) {
  return a - tto_floordiv(call, a, b) * b;
}

static inline int64_t tto_ceildiv(TtoCall* call, int64_t a, int64_t b) {
  return tto_floordiv(call, a, b) + (tto_mod(call, a, b) != 0);
}

static inline int64_t tto_min(TtoCall* call, int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t tto_max(TtoCall* call, int64_t a, int64_t b) { return a > b ? a : b; }

static inline int tto_ceil_log2(int64_t a) { return a <= 1 ? 0 : 64 - __builtin_clzll(a - 1); }

static inline int64_t tto_next_pow2(TtoCall* call, int64_t a) {
  if (tto_ceil_log2(a) > 62) return call->fault = 1;
  return (int64_t)1 << tto_ceil_log2(a);
}

/* For 0 <= x < 2^31, x / d is (mulhi(x, tto_multiplier(d)) + x) >> tto_ceil_log2(d). */
static inline uint32_t tto_multiplier(int64_t d) {
  return d <= 1 ? 0 : (uint32_t)(((((uint64_t)1 << tto_ceil_log2(d)) - d) << 32) / d + 1);
}
