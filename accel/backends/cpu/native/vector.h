// Vectors as wide as the processor's, in the extension that GCC and Clang share.
#pragma once
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

#define INLINE static inline __attribute__((always_inline))
// Every kernel takes the thread count first and returns a Status.
#define KERNEL extern "C" __attribute__((visibility("default"))) int

enum Status { DONE = 0, NO_MEMORY = 1 };

typedef int64_t i64;
typedef float vec __attribute__((vector_size(LANES * 4)));
typedef uint32_t bits __attribute__((vector_size(LANES * 4)));

constexpr float INF = __builtin_inff();

INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 most(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 parts(i64 total, i64 size) { return (total + size - 1) / size; }
INLINE i64 round_up(i64 total, i64 size) { return parts(total, size) * size; }

// Waking a thread costs about as much as this many light operations.
INLINE int team(i64 threads, i64 work) { return most(1, least(threads, work / 16384)); }

INLINE vec splat(float x) { return x - vec{}; }

INLINE vec load(const float* from, i64 count = LANES, float fill = 0) {
  vec v = splat(fill);
  memcpy(&v, from, count * sizeof(float));
  return v;
}

INLINE void store(float* to, vec v, i64 count = LANES) { memcpy(to, &v, count * sizeof(float)); }

// Call body(offset, count) on whole vectors, then on what is left.
template <class Body>
static inline __attribute__((flatten)) void each(i64 length, Body body) {
  i64 i = 0;
  for (; i + LANES <= length; i += LANES) body(i, LANES);
  if (i < length) body(i, length - i);
}

INLINE float sum(vec v) {
#pragma GCC unroll 4
  for (int half = LANES / 2; half; half /= 2)
#pragma GCC unroll 8
    for (int i = 0; i < half; i++) v[i] += v[i + half];
  return v[0];
}

// Passes over NaN, which reaches the result through exp instead.
INLINE float largest(const float* row, i64 length) {
  vec top = splat(-INF);
  each(length, [&](i64 i, i64 n) {
    vec v = load(row + i, n, -INF);
    top = v > top ? v : top;
  });
  float result = top[0];
#pragma GCC unroll 16
  for (int i = 1; i < LANES; i++) result = top[i] > result ? top[i] : result;
  return result;
}

// For x <= 0: within 2 ulp, zero where the result would be subnormal, and NaN for NaN.
INLINE vec exp_negative(vec x) {
  const float rounder = 12582912.f + 127;  // Leaves the biased exponent in the sum's low bits.
  vec shifted = x * 1.44269504f + rounder, n = shifted - rounder;
  vec r = x - n * 0.693359375f + n * 2.12194440e-4f;
  vec series = ((((r * 1.9875692e-4f + 1.3981999e-3f) * r + 8.3334519e-3f) * r + 4.1665796e-2f) * r +
                1.6666665e-1f) * r + 0.5f;
  vec result = (series * (r * r) + r + 1.f) * (vec)((bits)shifted << 23);
  return x < -87.f ? vec{} : result;
}

// Working memory that a thread keeps from call to call. Null when there is none to be had.
inline float* scratch(i64 floats) {
  static thread_local struct Held {
    float* data = nullptr;
    i64 size = 0;
    ~Held() { free(data); }
  } held;
  if (floats > held.size) {
    free(held.data);
    held.data = (float*)aligned_alloc(64, round_up(floats * sizeof(float), 64));
    held.size = held.data ? floats : 0;
  }
  return held.data;
}
