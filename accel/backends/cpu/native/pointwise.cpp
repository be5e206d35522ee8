// Activations and rotary embeddings.
#include "kernels.h"

// Each activation is x times a gate that rises from 0 to 1.
struct Gate {
  vec value, slope;
};

INLINE vec magnitude(vec x) { return (vec)((bits)x & 0x7fffffffu); }

INLINE Gate sigmoid(vec x) {
  vec small = exp_negative(-magnitude(x)), large = 1.f / (1.f + small);
  return {x < 0.f ? small * large : large, small * large * large};
}

// (1 + tanh u) / 2 is the sigmoid of 2u.
INLINE Gate tanh_gate(vec x) {
  const float linear = 1.5957691216f, cubic = linear * 0.044715f;
  Gate gate = sigmoid(x * (linear + cubic * x * x));
  return {gate.value, gate.slope * (linear + 3 * cubic * x * x)};
}

// The normal distribution, by Abramowitz and Stegun's 7.1.26 for erf: within 1e-7.
INLINE Gate normal_gate(vec x) {
  vec bell = exp_negative(-0.5f * x * x), t = 1.f / (1.f + 0.3275911f * 0.70710678f * magnitude(x));
  vec series = (((t * 1.061405429f - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f) * t + 0.254829592f;
  vec tail = 0.5f * t * series * bell;
  return {x < 0.f ? tail : 1.f - tail, bell * 0.39894228f};
}

template <class Body>
static void in_parallel(i64 threads, i64 length, Body body) {
  const i64 run = 4096;
#pragma omp parallel for num_threads(team(threads, length)) firstprivate(body)
  for (i64 first = 0; first < length; first += run)
    each(least(run, length - first), [=](i64 i, i64 n) { body(first + i, n); });
}

template <Gate gate_of(vec)>
static void gated(i64 threads, i64 length, const float* x, const float* dy, float* out) {
  if (!dy)
    return in_parallel(threads, length, [=](i64 i, i64 n) {
      vec v = load(x + i, n);
      store(out + i, v * gate_of(v).value, n);
    });
  in_parallel(threads, length, [=](i64 i, i64 n) {
    vec v = load(x + i, n);
    Gate gate = gate_of(v);
    store(out + i, load(dy + i, n) * (gate.value + v * gate.slope), n);
  });
}

KERNEL gelu(i64 threads, i64 length, i64 by_tanh, const float* x, const float* dy, float* out) {
  (by_tanh ? gated<tanh_gate> : gated<normal_gate>)(threads, length, x, dy, out);
  return DONE;
}

template <Gate gate_of(vec)>
static void gated_and_slope(i64 threads, i64 length, const float* x, float* y, const float* dy, float* dx) {
  in_parallel(threads, length, [=](i64 i, i64 n) {
    vec v = load(x + i, n);
    Gate gate = gate_of(v);
    store(y + i, v * gate.value, n);
    vec slope = gate.value + v * gate.slope;
    store(dx + i, dy ? load(dy + i, n) * slope : slope, n);
  });
}

void gelu_and_slope(i64 threads, i64 length, bool by_tanh, const float* x, float* y, const float* dy,
                    float* dx) {
  (by_tanh ? gated_and_slope<tanh_gate> : gated_and_slope<normal_gate>)(threads, length, x, y, dy, dx);
}

void add_to(i64 threads, i64 length, float* x, const float* other) {
  in_parallel(threads, length, [=](i64 i, i64 n) { store(x + i, load(x + i, n) + load(other + i, n), n); });
}

void multiply_by(i64 threads, i64 length, float* x, const float* other) {
  in_parallel(threads, length, [=](i64 i, i64 n) { store(x + i, load(x + i, n) * load(other + i, n), n); });
}

KERNEL swiglu_forward(i64 threads, i64 length, const float* x, const float* up, float* y) {
  in_parallel(threads, length, [=](i64 i, i64 n) {
    vec v = load(x + i, n);
    store(y + i, v * sigmoid(v).value * load(up + i, n), n);
  });
  return DONE;
}

KERNEL swiglu_backward(i64 threads, i64 length, const float* x, const float* up, const float* dy, float* dx,
                       float* dup) {
  in_parallel(threads, length, [=](i64 i, i64 n) {
    vec v = load(x + i, n), outer = load(dy + i, n);
    Gate gate = sigmoid(v);
    store(dx + i, outer * load(up + i, n) * (gate.value + v * gate.slope), n);
    store(dup + i, outer * v * gate.value, n);
  });
  return DONE;
}

// `y` is laid out [batch, length, heads, width]. A `direction` of -1 turns back, which is the gradient.
KERNEL rotary(i64 threads, i64 batch, i64 heads, i64 length, i64 width, const float* x, i64 batch_step,
              i64 head_step, i64 row_step, const float* cos, const float* sin, i64 table_batch, i64 half,
              double direction, float* y) {
#pragma omp parallel for num_threads(team(threads, batch * heads * length * width))
  for (i64 token = 0; token < batch * length; token++) {
    i64 b = token / length, position = token % length, angles = (table_batch > 1 ? token : position) * half;
    for (i64 head = 0; head < heads; head++) {
      const float* in = x + b * batch_step + head * head_step + position * row_step;
      float* out = y + (token * heads + head) * width;
      each(half, [=](i64 i, i64 n) {
        vec c = load(cos + angles + i, n), s = load(sin + angles + i, n) * (float)direction;
        vec first = load(in + i, n), second = load(in + half + i, n);
        store(out + i, first * c - second * s, n);
        store(out + half + i, second * c + first * s, n);
      });
      memcpy(out + 2 * half, in + 2 * half, (width - 2 * half) * sizeof(float));
    }
  }
  return DONE;
}
