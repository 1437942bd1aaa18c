/* The functions of spec/reals.py, for op libraries and for the runtime. A float is held as a double's bits. */
#ifndef TTO_REALS_H_
#define TTO_REALS_H_

#include "abi.h"

static inline double tto_real(int64_t bits) {
  double value;
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

static inline int64_t tto_real_bits(double value) {
  int64_t bits;
  __builtin_memcpy(&bits, &value, sizeof bits);
  return bits;
}

static inline int64_t tto_ratio(TtoCall* call, int64_t a, int64_t b) {
  call->fault |= b == 0;
  return tto_real_bits((double)a / (double)b);
}

static inline int64_t tto_real_add(TtoCall* call, int64_t a, int64_t b) { return tto_real_bits(tto_real(a) + tto_real(b)); }
static inline int64_t tto_real_mul(TtoCall* call, int64_t a, int64_t b) { return tto_real_bits(tto_real(a) * tto_real(b)); }

static inline int64_t tto_real_div(TtoCall* call, int64_t a, int64_t b) {
  call->fault |= tto_real(b) == 0;
  return tto_real_bits(tto_real(a) / tto_real(b));
}

static inline int64_t tto_real_pow(TtoCall* call, int64_t a, int64_t b) {
  const double x = tto_real(a), y = tto_real(b), power = __builtin_pow(x, y);
  call->fault |= __builtin_isfinite(x) && __builtin_isfinite(y) && !__builtin_isfinite(power);
  return tto_real_bits(power);
}

static inline int64_t tto_real_floor_ratio(TtoCall* call, int64_t a, int64_t b) {
  const double whole = __builtin_floor(tto_real(a) / tto_real(b));
  return __builtin_fabs(whole) < 0x1p63 ? (int64_t)whole : (call->fault = 1);
}

static inline int64_t tto_real_less(TtoCall* call, int64_t a, int64_t b) { return tto_real(a) < tto_real(b); }
static inline int64_t tto_real_equal(TtoCall* call, int64_t a, int64_t b) { return tto_real(a) == tto_real(b); }

#endif
