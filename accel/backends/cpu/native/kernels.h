// The kernels that a whole block is put together from.
#pragma once
#include "tile.h"

KERNEL linear_forward(i64 threads, i64 rows, i64 outputs, i64 inputs, const float* x, const float* weight,
                      const float* bias, float* y);
// A null gradient is not wanted.
KERNEL linear_backward(i64 threads, i64 rows, i64 outputs, i64 inputs, const float* x, const float* weight,
                       const float* dy, float* dx, float* dweight, float* dbias);

KERNEL norm_forward(i64 threads, i64 rows, i64 width, i64 centred, double eps, const float* x,
                    const float* weight, const float* bias, float* y);
KERNEL norm_backward(i64 threads, i64 rows, i64 width, i64 centred, double eps, const float* x,
                     const float* weight, const float* dy, float* dx, float* dweight, float* dbias);

// Given `dy`, `out` is the gradient of `x`.
KERNEL gelu(i64 threads, i64 length, i64 by_tanh, const float* x, const float* dy, float* out);
// y = gelu(x), and dx = dy times its slope. A null `dy` stands for ones.
void gelu_and_slope(i64 threads, i64 length, bool by_tanh, const float* x, float* y, const float* dy,
                    float* dx);
void multiply_by(i64 threads, i64 length, float* x, const float* other);
void add_to(i64 threads, i64 length, float* x, const float* other);

// [batch, heads, rows, features], with features adjacent.
template <class Element>
struct Heads {
  Element* data;
  i64 batch_step, head_step, row_step;
  Element* at(i64 batch, i64 head, i64 row) const {
    return data + batch * batch_step + head * head_step + row * row_step;
  }
};

// Python fills one as 64-bit integers, in this order. Only the backward pass has dq, dk and dv,
// and there `out` holds the output's gradient. `keep` may be null.
struct Attention {
  i64 batch, heads, kv_heads, queries, keys, width, causal;
  Heads<const uint8_t> keep;
  Heads<float> q, k, v, out, dq, dk, dv;
};

// Which weights are dropped follows from the seed and their place, so the backward pass needs no saved mask.
struct Dropout {
  double probability = 0;
  uint64_t seed = 0;
};

// One key head of one sample, and every query head that shares it.
int attend(const Attention& problem, i64 sample, i64 kv_head, float scale, Dropout dropout = {});
