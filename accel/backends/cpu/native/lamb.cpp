// LAMB in two passes over a tensor. The second finds the direction again, so it is never stored.
#include "vector.h"

constexpr i64 RUN = 2048;

INLINE vec direction(vec p, vec m, vec v, float eps, float decay) {
  vec root;
#pragma omp simd
  for (int i = 0; i < LANES; i++) root[i] = __builtin_sqrtf(v[i]);
  return m / (root + eps) + decay * p;
}

// Advance the moments, and write the squared norms of the weights and of the direction.
KERNEL lamb_measure(i64 threads, i64 length, const float* p, const float* g, float* m, float* v, double beta1,
                    double beta2, double eps, double decay, float* squares) {
  i64 runs = parts(length, RUN);
  float* sums = scratch(2 * runs);
  if (!sums) return NO_MEMORY;
#pragma omp parallel for num_threads(team(threads, length))
  for (i64 run = 0; run < runs; run++) {
    const float new_first = 1 - beta1, old_second = beta2, new_second = 1 - beta2, floor = eps,
                shrink = decay;
    vec weights = {}, directions = {};
    each(least(RUN, length - run * RUN), [&](i64 i, i64 n) {
      i += run * RUN;
      vec gradient = load(g + i, n), first = load(m + i, n), weight = load(p + i, n);
      first += (gradient - first) * new_first;
      vec second = load(v + i, n) * old_second + gradient * gradient * new_second;
      store(m + i, first, n);
      store(v + i, second, n);
      vec u = direction(weight, first, second, floor, shrink);
      // Lanes past the end hold 0/0 when eps is 0.
      if (n < LANES) u = load((float*)&u, n);
      weights += weight * weight;
      directions += u * u;
    });
    sums[2 * run] = sum(weights), sums[2 * run + 1] = sum(directions);
  }
  for (i64 column = 0; column < 2; column++) {
    double total = 0;
    for (i64 run = 0; run < runs; run++) total += sums[2 * run + column];
    squares[column] = total;
  }
  return DONE;
}

KERNEL lamb_move(i64 threads, i64 length, float* p, const float* m, const float* v, double eps, double decay,
                 double step) {
#pragma omp parallel for num_threads(team(threads, length))
  for (i64 first = 0; first < length; first += RUN)
    each(least(RUN, length - first), [=](i64 i, i64 n) {
      i += first;
      vec weight = load(p + i, n);
      store(p + i, weight + (float)step * direction(weight, load(m + i, n), load(v + i, n), eps, decay), n);
    });
  return DONE;
}
