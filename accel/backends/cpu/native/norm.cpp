// Layer norm, and RMS norm where `centred` is 0. The backward pass finds a row's statistics again,
// which costs less than saving them.
#include "kernels.h"

struct Statistics {
  float mean, inverse_deviation;
};

INLINE Statistics measure(const float* x, i64 width, bool centred, double eps) {
  vec total = {}, squares = {};
  if (centred) each(width, [&](i64 i, i64 n) { total += load(x + i, n); });
  float mean = sum(total) / width;
  each(width, [&](i64 i, i64 n) {
    vec v = load(x + i, n, mean) - mean;
    squares += v * v;
  });
  return {mean, 1 / __builtin_sqrtf(sum(squares) / width + (float)eps)};
}

KERNEL norm_forward(i64 threads, i64 rows, i64 width, i64 centred, double eps, const float* x,
                    const float* weight, const float* bias, float* y) {
#pragma omp parallel for num_threads(team(threads, rows * width))
  for (i64 row = 0; row < rows; row++) {
    const float* in = x + row * width;
    float* out = y + row * width;
    Statistics s = measure(in, width, centred, eps);
    each(width, [=](i64 i, i64 n) {
      vec scaled = (load(in + i, n) - s.mean) * s.inverse_deviation * load(weight + i, n);
      store(out + i, bias ? scaled + load(bias + i, n) : scaled, n);
    });
  }
  return DONE;
}

// `dx` may be `dy`.
KERNEL norm_backward(i64 threads, i64 rows, i64 width, i64 centred, double eps, const float* x,
                     const float* weight, const float* dy, float* dx, float* dweight, float* dbias) {
  // Sums are taken over groups of rows that do not depend on the number of threads.
  i64 size = most(32, parts(rows, 64)), groups = parts(rows, size), step = round_up(width, 16);
  float* sums = scratch(groups * 2 * step);
  if (!sums) return NO_MEMORY;
#pragma omp parallel for num_threads(team(threads, rows * width))
  for (i64 group = 0; group < groups; group++) {
    float *weight_sum = sums + group * 2 * step, *bias_sum = weight_sum + step;
    memset(weight_sum, 0, 2 * step * sizeof(float));
    for (i64 row = group * size; row < least(rows, (group + 1) * size); row++) {
      const float *in = x + row * width, *outer = dy + row * width;
      Statistics s = measure(in, width, centred, eps);
      vec total = {}, aligned = {};
      each(width, [&](i64 i, i64 n) {
        vec normal = (load(in + i, n, s.mean) - s.mean) * s.inverse_deviation, g = load(outer + i, n);
        vec weighted = g * load(weight + i, n);
        store(weight_sum + i, load(weight_sum + i) + g * normal);
        store(bias_sum + i, load(bias_sum + i) + g);
        total += weighted;
        aligned += weighted * normal;
      });
      float shift = centred ? sum(total) / width : 0, slope = sum(aligned) / width;
      each(width, [=](i64 i, i64 n) {
        vec normal = (load(in + i, n) - s.mean) * s.inverse_deviation;
        vec weighted = load(outer + i, n) * load(weight + i, n);
        store(dx + row * width + i, (weighted - shift - normal * slope) * s.inverse_deviation, n);
      });
    }
  }
  each(width, [=](i64 i, i64 n) {
    vec weight_total = {}, bias_total = {};
    for (i64 group = 0; group < groups; group++) {
      weight_total += load(sums + group * 2 * step + i);
      bias_total += load(sums + group * 2 * step + step + i);
    }
    if (dweight) store(dweight + i, weight_total, n);
    if (dbias) store(dbias + i, bias_total, n);
  });
  return DONE;
}
