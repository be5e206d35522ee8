// Attention for rows short enough that one head's keys and values stay in cache. Queries are taken a
// band at a time, over only the keys that the band can see. The backward pass recomputes the weights.
#include "kernels.h"

constexpr i64 BAND = 4 * TILE_ROWS;

// One past the last key that a query sees.
INLINE i64 reach_of(const Attention& p, i64 b, i64 head, i64 query) {
  i64 end = p.causal ? most(0, query + 1 + p.keys - p.queries) : p.keys;
  if (!p.keep.data) return end;
  const uint8_t* seen = p.keep.at(b, head, query);
  for (uint64_t word; end >= 8 && (memcpy(&word, seen + end - 8, 8), !word);) end -= 8;
  while (end && !seen[end - 1]) end--;
  return end;
}

// c [m, n] (+)= a [m, k] @ the first k rows of panels that are `depth` deep.
static void product(i64 m, i64 n, i64 k, Matrix a, const float* panels, i64 depth, float* c, i64 c_step,
                    bool add = false) {
  for (i64 j = 0; j < n; j += TILE_COLUMNS)
    for (i64 i = 0; i < m; i += TILE_ROWS) {
      float* corner = c + i * c_step + j;
      tile(m - i, n - j, k, a.from(i, 0), panels + j * depth, {add ? corner : nullptr, c_step}, corner,
           c_step);
    }
}

// Set the scores that a query may not see to minus infinity, to the end of its last vector.
INLINE void hide(float* row, i64 reach, const uint8_t* seen) {
  if (seen && memchr(seen, 0, reach)) {
#pragma omp simd
    for (i64 j = 0; j < reach; j++) row[j] = seen[j] ? row[j] : -INF;
  }
  if (i64 left = reach % LANES) {
    vec lane;
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++) lane[i] = i;
    store(row + reach - left, lane < float(left) ? load(row + reach - left) : splat(-INF));
  }
}

// Turn each row's scores into weights, with zeros from its reach to `length`. Each stage covers the whole
// band, since within one short row every stage would wait for the one before.
static void softmax(float* band, i64 step, i64 rows, const i64* reaches, i64 length, float scale) {
  float tops[BAND], factors[BAND];
  for (i64 i = 0; i < rows; i++) tops[i] = largest(band + i * step, round_up(reaches[i], LANES));
  for (i64 i = 0; i < rows; i++) {
    float* row = band + i * step;
    vec total = {}, top = splat(tops[i]);
    for (i64 j = 0; j < reaches[i]; j += LANES) {
      vec e = exp_negative((load(row + j) - top) * scale);
      store(row + j, e);
      total += e;
    }
    factors[i] = 1 / sum(total);
  }
  for (i64 i = 0; i < rows; i++) {
    float *row = band + i * step, factor = factors[i];
    for (i64 j = 0, reach = reaches[i]; j < length; j += LANES)
      store(row + j, j < reach ? load(row + j) * factor : vec{});
  }
}

// From the gradient of the weights to that of the scores, in place.
static void softmax_backward(const float* weights, float* band, i64 step, i64 rows, i64 length, float scale) {
  float means[BAND];
  for (i64 i = 0; i < rows; i++) {
    vec total = {};
    for (i64 j = i * step; j < i * step + length; j += LANES) total += load(weights + j) * load(band + j);
    means[i] = sum(total);
  }
  for (i64 i = 0; i < rows; i++) {
    vec mean = splat(means[i]);
    for (i64 j = i * step; j < i * step + length; j += LANES)
      store(band + j, load(weights + j) * (load(band + j) - mean) * scale);
  }
}

// SplitMix64's output function.
INLINE uint64_t mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
  x = (x ^ x >> 27) * 0x94d049bb133111ebu;
  return x ^ x >> 31;
}

// Zero the dropped weights of the queries from number `first` on, and scale up the others.
static void drop(float* band, i64 step, i64 rows, i64 length, Dropout dropout, i64 first) {
  if (!dropout.probability) return;
  const uint32_t threshold = dropout.probability * 4294967296.;
  const float gain = 1 / (1 - dropout.probability);
  bits lane;
  for (int i = 0; i < LANES; i++) lane[i] = i;
  for (i64 i = 0; i < rows; i++) {
    uint64_t key = mix(dropout.seed + (first + i) * 0x9e3779b97f4a7c15u);
    for (i64 j = 0; j < length; j += LANES) {
      // MurmurHash3's 32-bit finaliser, with half of the query's key mixed in before each multiplication.
      bits x = (lane + uint32_t(j)) * 0x9e3779b9u + uint32_t(key);
      x = (x ^ x >> 16) * 0x85ebca6bu + uint32_t(key >> 32);
      x = (x ^ x >> 13) * 0xc2b2ae35u;
      float* at = band + i * step + j;
      store(at, load(at) * ((x ^ x >> 16) < threshold ? vec{} : splat(gain)));
    }
  }
}

static void clear(float* rows, i64 count, i64 width, i64 step) {
  for (i64 i = 0; i < count; i++) memset(rows + i * step, 0, width * sizeof(float));
}

static bool all_zero(Matrix rows, i64 count, i64 width) {
  for (i64 i = 0; i < count; i++)
    for (i64 j = 0; j < width; j++)
      if (rows.data[i * rows.row_step + j] != 0) return false;
  return true;
}

int attend(const Attention& p, i64 b, i64 kv_head, float scale, Dropout dropout) {
  const bool backward = p.dq.data;
  const i64 group = p.heads / p.kv_heads, width = p.width;
  i64 keys = 0;
  for (i64 head = kv_head * group; head < (kv_head + 1) * group; head++)
    for (i64 query = p.queries - 1; query >= 0 && keys < p.keys; query--)
      keys = most(keys, reach_of(p, b, head, query));

  const i64 wide = round_up(width, TILE_COLUMNS), step = round_up(keys, TILE_COLUMNS) + 16,
            sheet = wide * step;
  float* k_columns = scratch(5 * sheet + 2 * BAND * step + BAND * wide);
  if (!k_columns) return NO_MEMORY;
  float *v_packed = k_columns + sheet, *k_rows = v_packed + sheet, *dk = k_rows + sheet, *dv = dk + sheet;
  float *weights = dv + sheet, *d_scores = weights + BAND * step, *band = d_scores + BAND * step;
  Matrix k{p.k.at(b, kv_head, 0), p.k.row_step, 1}, v{p.v.at(b, kv_head, 0), p.v.row_step, 1};
  pack_panels(k.transposed(), width, keys, k_columns);
  if (backward) {
    pack_panels(v.transposed(), width, keys, v_packed);
    pack_panels(k, keys, width, k_rows);
    memset(dk, 0, 2 * sheet * sizeof(float));
  } else {
    pack_panels(v, keys, width, v_packed);
  }

  for (i64 head = kv_head * group; head < (kv_head + 1) * group; head++)
    for (i64 first = 0; first < p.queries; first += BAND) {
      i64 rows = least(BAND, p.queries - first), reaches[BAND], reach = 0;
      Matrix q{p.q.at(b, head, first), p.q.row_step, 1}, d_out{p.out.at(b, head, first), p.out.row_step, 1};
      // Padded queries send back no gradient.
      if (backward && all_zero(d_out, rows, width)) {
        clear(p.dq.at(b, head, first), rows, width, p.dq.row_step);
        continue;
      }
      for (i64 i = 0; i < rows; i++) reach = most(reach, reaches[i] = reach_of(p, b, head, first + i));
      i64 length = round_up(reach, TILE_COLUMNS);
      product(rows, length, width, q, k_columns, width, weights, step);
      for (i64 i = 0; i < rows; i++)
        hide(weights + i * step, reaches[i], p.keep.data ? p.keep.at(b, head, first + i) : nullptr);
      softmax(weights, step, rows, reaches, length, scale);
      const i64 number = (b * p.heads + head) * p.queries + first;
      if (!backward) {
        drop(weights, step, rows, length, dropout, number);
        product(rows, width, reach, {weights, step, 1}, v_packed, keys, p.out.at(b, head, first),
                p.out.row_step);
        continue;
      }
      product(rows, length, width, d_out, v_packed, width, d_scores, step);
      drop(d_scores, step, rows, length, dropout, number);
      softmax_backward(weights, d_scores, step, rows, length, scale);
      drop(weights, step, rows, length, dropout, number);
      product(rows, width, reach, {d_scores, step, 1}, k_rows, keys, p.dq.at(b, head, first), p.dq.row_step);
      pack_panels(d_out, rows, width, band);
      product(reach, wide, rows, {weights, 1, step}, band, rows, dv, wide, true);
      pack_panels(q, rows, width, band);
      product(reach, wide, rows, {d_scores, 1, step}, band, rows, dk, wide, true);
    }

  if (backward) {
    for (i64 key = 0; key < keys; key++) {
      memcpy(p.dk.at(b, kv_head, key), dk + key * wide, width * sizeof(float));
      memcpy(p.dv.at(b, kv_head, key), dv + key * wide, width * sizeof(float));
    }
    clear(p.dk.at(b, kv_head, keys), p.keys - keys, width, p.dk.row_step);
    clear(p.dv.at(b, kv_head, keys), p.keys - keys, width, p.dv.row_step);
  }
  return DONE;
}

// `scale` is positive.
KERNEL attention(i64 threads, const Attention* problem, double scale) {
  const Attention& p = *problem;
  int status = DONE;
  threads = team(threads, p.batch * p.heads * p.queries * p.keys * 4);
#pragma omp parallel for num_threads(threads) schedule(guided) reduction(| : status)
  for (i64 task = 0; task < p.batch * p.kv_heads; task++)
    status |= attend(p, task / p.kv_heads, task % p.kv_heads, scale);
  return status;
}

// `problem` has a batch of sequences that lie end to end. Each starts at its entry of `starts`, and its keys
// at that of `key_starts`. `probability` is below 1.
KERNEL packed_attention(i64 threads, const Attention* problem, double scale, const i64* starts,
                        const i64* key_starts, double probability, i64 seed) {
  const Attention& p = *problem;
  int status = DONE;
  threads = team(threads, p.heads * p.queries * p.keys / p.batch * 4);
#pragma omp parallel for num_threads(threads) schedule(dynamic) reduction(| : status)
  for (i64 task = 0; task < p.batch * p.kv_heads; task++) {
    const i64 sequence = task / p.kv_heads, start = starts[sequence], key_start = key_starts[sequence];
    Attention one = p;
    one.queries = starts[sequence + 1] - start, one.keys = key_starts[sequence + 1] - key_start;
    auto skip = [](Heads<float>& heads, i64 tokens) {
      if (heads.data) heads.data += tokens * heads.row_step;
    };
    skip(one.q, start), skip(one.out, start), skip(one.dq, start);
    skip(one.k, key_start), skip(one.v, key_start), skip(one.dk, key_start), skip(one.dv, key_start);
    status |= attend(one, 0, task % p.kv_heads, scale, {probability, mix(seed + sequence)});
  }
  return status;
}
