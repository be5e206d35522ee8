// Cross-entropy of rows of logits, each finished while it is still in cache.
#include "vector.h"

// Targets are in the vocabulary, or negative for an ignored row. Given `scale`, the logits become their
// gradient.
KERNEL cross_entropy_rows(i64 threads, i64 rows, i64 vocabulary, float* logits, const i64* targets,
                          const float* scale, float* losses) {
#pragma omp parallel for num_threads(team(threads, rows * vocabulary))
  for (i64 row = 0; row < rows; row++) {
    float* x = logits + row * vocabulary;
    i64 target = targets[row];
    if (target < 0) {
      losses[row] = 0;
      memset(x, 0, vocabulary * sizeof(float));
      continue;
    }
    float top = largest(x, vocabulary), chosen = x[target] - top;
    // A running fp32 sum would lose the many small terms that follow a large one.
    double total = 0;
    for (i64 first = 0; first < vocabulary; first += 256) {
      vec part = {};
      each(least(256, vocabulary - first), [&](i64 i, i64 n) {
        vec e = exp_negative(load(x + first + i, n, -INF) - top);
        store(x + first + i, e, n);
        part += e;
      });
      total += sum(part);
    }
    losses[row] = __builtin_log(total) - chosen;
    if (!scale) continue;
    float factor = *scale / total, at_target = *scale * (x[target] / total - 1);
    each(vocabulary, [=](i64 i, i64 n) { store(x + i, load(x + i, n) * factor, n); });
    x[target] = at_target;
  }
  return DONE;
}
