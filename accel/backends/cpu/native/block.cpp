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
  i64 tokens, width, mlp, heads, causal, norm_first, by_tanh, lean, rows;
  const i64* starts;
  Parameters<const float> parameters;
  Parameters<float> gradients;
};

struct Block : Form {
  i64 threads;
  double eps;
  // Python sizes both by the same list. `kept` lasts until the backward pass, and `work` for this call.
  float *kept, *work;
  float *qkv = take(kept, 3 * width), *seen = take(kept, width), *raised = take(kept, mlp);
  // The sums with the residual. Where norms come first, the second is the block's output.
  float *first_sum = take(kept, width), *second_sum = take(kept, norm_first ? 0 : width);
  // A `lean` block computes these again, which is cheap and keeps two fifths less.
  float *attention_input = take(lean ? work : kept, norm_first ? width : 0);
  float *mlp_input = take(lean ? work : kept, width), *activated = take(lean ? work : kept, mlp);
  int status = DONE;

  float* take(float*& from, i64 floats_a_token) const {
    from += tokens * floats_a_token;
    return from - tokens * floats_a_token;
  }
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

  // Unless the block is lean, `raised` is left holding the activation's slope.
  void expand(const float* residual, float* y) {
    linear(parameters.up, mlp, width, mlp_input, raised);
    if (lean)
      gelu(threads, tokens * mlp, by_tanh, raised, nullptr, activated);
    else
      gelu_and_slope(threads, tokens * mlp, by_tanh, raised, activated, nullptr, raised);
    linear(parameters.down, width, mlp, activated, y);
    add_to(threads, size(), y, residual);
  }
  void expand_back(const float* dy, float* wide, float* dx) {
    linear_back(parameters.down, {}, width, mlp, nullptr, dy, wide);
    if (lean)
      gelu_and_slope(threads, tokens * mlp, by_tanh, raised, activated, wide, wide);
    else
      multiply_by(threads, tokens * mlp, wide, raised);
    linear_back(parameters.up, gradients.up, mlp, width, mlp_input, wide, dx);
    linear_back(parameters.down, gradients.down, width, mlp, activated, dy, nullptr);
  }

  void forward(const float* x, float* y) {
    if (norm_first) {
      norm(parameters.attention_norm, x, attention_input);
      attention(attention_input, x, first_sum);
      norm(parameters.mlp_norm, first_sum, mlp_input);
      expand(first_sum, y);
    } else {
      attention(x, x, first_sum);
      norm(parameters.attention_norm, first_sum, mlp_input);
      expand(mlp_input, second_sum);
      norm(parameters.mlp_norm, second_sum, y);
    }
  }

  void backward(const float* x, const float* dy, float* dx) {
    float *d_sum = take(work, width), *wide = take(work, most(mlp, 3 * width));
    if (norm_first) {
      if (lean) norm(parameters.mlp_norm, first_sum, mlp_input);
      expand_back(dy, wide, dx);
      norm_back(parameters.mlp_norm, gradients.mlp_norm, first_sum, dx, d_sum);
      add_to(threads, size(), d_sum, dy);
      if (lean) norm(parameters.attention_norm, x, attention_input);
      attention_back(attention_input, d_sum, wide, dx);
      norm_back(parameters.attention_norm, gradients.attention_norm, x, dx, dx);
    } else {
      norm_back(parameters.mlp_norm, gradients.mlp_norm, second_sum, dy, d_sum);
      if (lean) norm(parameters.attention_norm, first_sum, mlp_input);
      expand_back(d_sum, wide, dx);
      add_to(threads, size(), dx, d_sum);
      norm_back(parameters.attention_norm, gradients.attention_norm, first_sum, dx, d_sum);
      attention_back(x, d_sum, wide, dx);
    }
    add_to(threads, size(), dx, d_sum);
  }
};

KERNEL block_forward(i64 threads, const Form* form, double eps, float* kept, float* work, const float* x,
                     float* y) {
  Block block{*form, threads, eps, kept, work};
  block.forward(x, y);
  return block.status;
}

KERNEL block_backward(i64 threads, const Form* form, double eps, float* kept, float* work, const float* x,
                      const float* dy, float* dx) {
  Block block{*form, threads, eps, kept, work};
  block.backward(x, dy, dx);
  return block.status;
}
