// The squared norms of many tensors in one call, for clipping.
#include "vector.h"

constexpr i64 RUN = 4096;

struct Span {
  const float* data;
  i64 length;
};

KERNEL squared_norms(i64 threads, i64 count, const Span* spans, float* squares) {
  i64 runs = 0;
  for (i64 t = 0; t < count; t++) runs += parts(spans[t].length, RUN);
  float* sums = scratch(runs);
  if (!sums) return NO_MEMORY;
#pragma omp parallel num_threads(team(threads, runs * RUN))
  for (i64 t = 0, before = 0; t < count; before += parts(spans[t++].length, RUN)) {
#pragma omp for nowait
    for (i64 first = 0; first < spans[t].length; first += RUN) {
      const float* x = spans[t].data + first;
      i64 length = least(RUN, spans[t].length - first), half = length / 2;
      // Two sums, so that one does not wait for the last addition to the other.
      vec left = {}, right = load(x + 2 * half, length % 2);
      right *= right;
      each(half, [&](i64 i, i64 n) {
        vec a = load(x + i, n), b = load(x + half + i, n);
        left += a * a, right += b * b;
      });
      sums[before + first / RUN] = sum(left + right);
    }
  }
  for (i64 t = 0; t < count; t++) {
    double total = 0;
    for (i64 run = parts(spans[t].length, RUN); run; run--) total += *sums++;
    squares[t] = total;
  }
  return DONE;
}
