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

// All the threads, or one for too few light operations. A team in between would make GNU's OpenMP end
// the spare threads and start them again.
INLINE int team(i64 threads, i64 work) { return work < 32768 ? 1 : threads; }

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

template <class Join>
INLINE float fold(vec v, Join join) {
  typedef float four __attribute__((vector_size(16)));
  union {
    vec whole;
    four quarters[LANES / 4];
  } split{v};
  four f = split.quarters[0];
#pragma GCC unroll 4
  for (int i = 1; i < LANES / 4; i++) f = join(f, split.quarters[i]);
  f = join(f, four{f[2], f[3], f[0], f[1]});
  return join(f[0], f[1]);
}

INLINE float sum(vec v) {
  return fold(v, [](auto a, auto b) { return a + b; });
}

// Passes over NaN, which reaches the result through exp instead.
INLINE float largest(const float* row, i64 length) {
  auto larger = [](auto a, auto b) { return a > b ? a : b; };
  vec top = splat(-INF);
  each(length, [&](i64 i, i64 n) { top = larger(load(row + i, n, -INF), top); });
  return fold(top, larger);
}

// For x <= 0: within 2 ulp, zero where the result would be subnormal, and NaN for NaN.
INLINE vec exp_negative(vec x) {
  const float rounder = 12582912.f + 127;  // Leaves the biased exponent in the sum's low bits.
  vec shifted = x * 1.44269504f + rounder, n = shifted - rounder;
  vec r = x - n * 0.693359375f + n * 2.12194440e-4f;
  vec square = r * r;
  vec series = (r * 1.9875692e-4f + 1.3981999e-3f) * square + (r * 8.3334519e-3f + 4.1665796e-2f);
  vec result =
      ((series * square + (r * 1.6666665e-1f + 0.5f)) * square + (r + 1.f)) * (vec)((bits)shifted << 23);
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
