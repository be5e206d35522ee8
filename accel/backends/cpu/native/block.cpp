// A whole transformer block in one call, forward or backward, over rows of any lengths laid end to end.
#include "kernels.h"

template <class Element>
struct Parameters {
  struct Layer {
    Element *weight, *bias;
  } attention_norm, qkv, out, mlp_norm, up, down;
};
typedef Parameters<const float>::Layer Layer;
typedef Parameters<float>::Layer LayerGradient;

// Python fills one as 64-bit integers, in this order. `starts` has one entry more than there are rows.
struct Form {
  i64 tokens, width, mlp, heads, causal, norm_first, by_tanh, rows;
  const i64* starts;
  Parameters<const float> parameters;
  Parameters<float> gradients;
};

struct Block : Form {
  i64 threads;
  double eps;
  // Kept for the backward pass, 7 * width + 2 * mlp floats for each token. Beside each norm is its output
  // where the norm comes first, and its input where it comes last.
  float *kept, *beside_attention_norm = kept, *qkv = kept + size(), *seen = kept + 4 * size(),
               *middle = kept + 5 * size(), *beside_mlp_norm = kept + 6 * size(), *slope = kept + 7 * size(),
               *activated = slope + tokens * mlp;
  int status = DONE;

  i64 size() const { return tokens * width; }

  void norm(Layer layer, const float* x, float* y) {
    status |= norm_forward(threads, tokens, width, true, eps, x, layer.weight, layer.bias, y);
  }
  void norm_back(Layer layer, LayerGradient into, const float* x, const float* dy, float* dx) {
    status |=
        norm_backward(threads, tokens, width, true, eps, x, layer.weight, dy, dx, into.weight, into.bias);
  }
  void linear(Layer layer, i64 outputs, i64 inputs, const float* x, float* y) {
    status |= linear_forward(threads, tokens, outputs, inputs, x, layer.weight, layer.bias, y);
  }
  void linear_back(Layer layer, LayerGradient into, i64 outputs, i64 inputs, const float* x, const float* dy,
                   float* dx) {
    status |=
        linear_backward(threads, tokens, outputs, inputs, x, layer.weight, dy, dx, into.weight, into.bias);
  }

  // Given `d_qkv` it is the backward pass, and `out` holds the output's gradient.
  void attend_rows(float* out, float* d_qkv) {
    const i64 head = width / heads;
    int failed = DONE;
#pragma omp parallel for num_threads(team(threads, size() * 16)) schedule(guided) reduction(| : failed)
    for (i64 task = 0; task < rows * heads; task++) {
      i64 start = starts[task / heads], length = starts[task / heads + 1] - start;
      auto part = [&](float* all, i64 which) {
        return Heads<float>{all ? all + start * 3 * width + which * head : all, 0, 3 * head, 3 * width};
      };
      Attention row{1, heads, heads, length, length, head, causal};
      row.q = part(qkv, 0), row.k = part(qkv, 1), row.v = part(qkv, 2);
      row.dq = part(d_qkv, 0), row.dk = part(d_qkv, 1), row.dv = part(d_qkv, 2);
      row.out = {out + start * width, 0, head, width};
      failed |= attend(row, 0, task % heads, 1 / __builtin_sqrt(head));
    }
    status |= failed;
  }

  void attention(const float* x, const float* residual, float* y) {
    linear(parameters.qkv, 3 * width, width, x, qkv);
    attend_rows(seen, nullptr);
    linear(parameters.out, width, width, seen, y);
    add_to(threads, size(), y, residual);
  }
  void attention_back(const float* x, const float* dy, float* wide, float* dx) {
    linear_back(parameters.out, gradients.out, width, width, seen, dy, dx);
    attend_rows(dx, wide);
    linear_back(parameters.qkv, gradients.qkv, 3 * width, width, x, wide, dx);
  }

  void expand(const float* x, const float* residual, float* y) {
    linear(parameters.up, mlp, width, x, slope);
    gelu_and_slope(threads, tokens * mlp, by_tanh, slope, activated);
    linear(parameters.down, width, mlp, activated, y);
    add_to(threads, size(), y, residual);
  }
  void expand_back(const float* x, const float* dy, float* wide, float* dx) {
    linear_back(parameters.down, gradients.down, width, mlp, activated, dy, wide);
    multiply_by(threads, tokens * mlp, wide, slope);
    linear_back(parameters.up, gradients.up, mlp, width, x, wide, dx);
  }

  void forward(const float* x, float* y) {
    if (norm_first) {
      norm(parameters.attention_norm, x, beside_attention_norm);
      attention(beside_attention_norm, x, middle);
      norm(parameters.mlp_norm, middle, beside_mlp_norm);
      expand(beside_mlp_norm, middle, y);
    } else {
      attention(x, x, beside_attention_norm);
      norm(parameters.attention_norm, beside_attention_norm, middle);
      expand(middle, middle, beside_mlp_norm);
      norm(parameters.mlp_norm, beside_mlp_norm, y);
    }
  }

  void backward(const float* x, const float* dy, float* work, float* dx) {
    float *d_sum = work, *wide = work + size();
    if (norm_first) {
      expand_back(beside_mlp_norm, dy, wide, dx);
      norm_back(parameters.mlp_norm, gradients.mlp_norm, middle, dx, d_sum);
      add_to(threads, size(), d_sum, dy);
      attention_back(beside_attention_norm, d_sum, wide, dx);
      norm_back(parameters.attention_norm, gradients.attention_norm, x, dx, dx);
    } else {
      norm_back(parameters.mlp_norm, gradients.mlp_norm, beside_mlp_norm, dy, d_sum);
      expand_back(middle, d_sum, wide, dx);
      add_to(threads, size(), dx, d_sum);
      norm_back(parameters.attention_norm, gradients.attention_norm, beside_attention_norm, dx, d_sum);
      attention_back(x, d_sum, wide, dx);
    }
    add_to(threads, size(), dx, d_sum);
  }
};

KERNEL block_forward(i64 threads, const Form* form, double eps, const float* x, float* kept, float* y) {
  Block block{*form, threads, eps, kept};
  block.forward(x, y);
  return block.status;
}

// `work` has width + max(mlp, 3 * width) floats for each token.
KERNEL block_backward(i64 threads, const Form* form, double eps, const float* x, float* kept, const float* dy,
                      float* work, float* dx) {
  Block block{*form, threads, eps, kept};
  block.backward(x, dy, work, dx);
  return block.status;
}
