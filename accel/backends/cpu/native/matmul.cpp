// Matmuls. Each thread takes a rectangle of the result, so none waits for another and the
// order of every sum is the same for any number of threads.
#include "kernels.h"

// A packed block of B stays in a 512 KiB second-level cache while the rows of A pass by.
constexpr i64 BLOCK_FLOATS = 96 * 1024, BLOCK_DEPTH = 384;
constexpr i64 SMALL_WEIGHT = 256 * 1024;
// Floats in a cache line.
constexpr i64 LINE = 16;
// A transposed A is packed too, three cache lines of each column at a time.
constexpr i64 BAND = 8 * TILE_ROWS, BAND_DEPTH = 256;

INLINE bool is_transposed(Matrix a) { return a.row_step == 1 && a.column_step != 1; }
// A wide tile does enough arithmetic for each cache line to read a transposed A where it lies.
INLINE bool needs_packing(Matrix a) { return is_transposed(a) && (WIDE_PANELS == 1 || a.column_step > 512); }

INLINE i64 even_parts(i64 total, i64 limit, i64 multiple) {
  return round_up(parts(total, parts(total, limit)), multiple);
}

// Fetches runs of memory a few lines at a time, between tiles, ahead of their use.
struct Lookahead {
  const float* run;
  i64 runs, length, step, turns, offset = 0, lines = parts(runs * parts(length, LINE), turns);
  void advance() {
    for (i64 i = 0; i < lines && runs > 0; i++) {
      __builtin_prefetch(run + offset, 0, 2);
      if ((offset += LINE) >= length) offset = 0, run += step, runs--;
    }
  }
};

static void pack_band(Matrix a, i64 rows, i64 depth, float* band) {
  for (i64 k = 0; k < depth; k++) {
    i64 i = 0;
    for (; i + TILE_ROWS <= rows; i += TILE_ROWS)
      memcpy(band + i * depth + k * TILE_ROWS, a.from(i, k).data, TILE_ROWS * sizeof(float));
    if (i < rows) memcpy(band + i * depth + k * TILE_ROWS, a.from(i, k).data, (rows - i) * sizeof(float));
  }
}

static void multiply_block(i64 m, i64 n, i64 depth, Matrix a, const float* panels, Addend addend, float* c,
                           i64 c_step, float* band, Lookahead next_block) {
  bool packs = needs_packing(a);
  i64 size = packs ? BAND : TILE_ROWS, tiles = size / TILE_ROWS * parts(n, WIDE_COLUMNS);
  for (i64 first = 0; first < m; first += size) {
    i64 rows = least(size, m - first), next = least(size, m - first - size);
    const float* ahead = a.from(first + size, 0).data;
    Lookahead lookahead = packs ? Lookahead{ahead, next > 0 ? depth : 0, next + LINE, a.column_step, tiles}
                                : Lookahead{ahead, is_transposed(a) ? 0 : next, depth, a.row_step, tiles};
    if (packs) pack_band(a.from(first, 0), rows, depth, band);
    for (i64 i = 0; i < rows; i += TILE_ROWS) {
      Matrix strip = packs ? Matrix{band + i * depth, 1, TILE_ROWS} : a.from(first, 0);
      for (i64 j = 0; j < n; j += WIDE_COLUMNS) {
        lookahead.advance();
        next_block.advance();
        wide_tile(rows - i, n - j, depth, strip, panels + j * depth, addend.from(first + i, j),
                  c + (first + i) * c_step + j, c_step);
      }
    }
  }
}

static int multiply_alone(i64 m, i64 n, i64 k, Matrix a, Matrix b, Addend addend, float* c, i64 c_step) {
  if (m <= 0 || n <= 0) return DONE;
  float* panels = scratch(BLOCK_FLOATS + BAND * BAND_DEPTH);
  if (!panels) return NO_MEMORY;
  i64 depth = even_parts(k, is_transposed(a) ? BAND_DEPTH : BLOCK_DEPTH, 8);
  i64 width = even_parts(n, BLOCK_FLOATS / depth / WIDE_COLUMNS * WIDE_COLUMNS, WIDE_COLUMNS);
  for (i64 p = 0; p < k; p += depth)
    for (i64 j = 0; j < n; j += width) {
      pack_panels(b.from(p, j), least(depth, k - p), least(width, n - j), panels);
      i64 next_j = j + width < n ? j + width : 0, next_p = next_j ? p : p + depth;
      i64 next_depth = most(0, least(depth, k - next_p)), next_width = least(width, n - next_j);
      i64 tiles = parts(m, TILE_ROWS) * parts(least(width, n - j), WIDE_COLUMNS);
      const float* ahead = b.from(next_p, next_j).data;
      Lookahead next_block = b.column_step == 1
                                 ? Lookahead{ahead, next_depth, next_width, b.row_step, tiles}
                                 : Lookahead{ahead, next_width, next_depth, b.column_step, tiles};
      multiply_block(m, least(width, n - j), least(depth, k - p), a.from(0, p), panels,
                     (p ? Addend{c, c_step} : addend).from(0, j), c + j, c_step, panels + BLOCK_FLOATS,
                     next_block);
    }
  return DONE;
}

// Fortran's, which reads matrices by column. Where it is set, it takes the matmuls that it can.
typedef void Sgemm(const char* transpose_a, const char* transpose_b, const int* m, const int* n, const int* k,
                   const float* alpha, const float* a, const int* a_step, const float* b, const int* b_step,
                   const float* beta, float* c, const int* c_step);
static Sgemm* sgemm;

KERNEL use_sgemm(i64, Sgemm* function) {
  sgemm = function;
  return DONE;
}

// BLAS's "leading dimension" of a matrix that it can read, else 0.
INLINE i64 leading_step(Matrix x, i64 rows, i64 columns) {
  if (x.column_step == 1) return x.row_step >= columns ? x.row_step : 0;
  return x.row_step == 1 && x.column_step >= rows ? x.column_step : 0;
}

static bool multiply_by_sgemm(i64 threads, i64 m, i64 n, i64 k, Matrix a, Matrix b, Addend addend, float* c) {
  i64 a_step = leading_step(a, m, k), b_step = leading_step(b, k, n);
  if (!sgemm || !a_step || !b_step || (m | n | k | a_step | b_step) > INT32_MAX) return false;
  // For the matmuls of a small layer, packing both operands costs the library more than it gains.
  if (WIDE_PANELS > 1 && least(m * n, least(m * k, k * n)) <= SMALL_WEIGHT) return false;
  if (addend.data && addend.data != c) {
#pragma omp parallel for num_threads(team(threads, m * n))
    for (i64 i = 0; i < m; i++) memcpy(c + i * n, addend.from(i, 0).data, n * sizeof(float));
  }
  const int rows = m, columns = n, depth = k, a_leading = a_step, b_leading = b_step;
  const float one = 1, beta = addend.data != nullptr;
  sgemm(b.column_step == 1 ? "N" : "T", a.column_step == 1 ? "N" : "T", &columns, &rows, &depth, &one, b.data,
        &b_leading, a.data, &a_leading, &beta, c, &columns);
  return true;
}

// c [m, n] = addend + a [m, k] @ b [k, n], with k > 0.
static int multiply(i64 threads, i64 m, i64 n, i64 k, Matrix a, Matrix b, Addend addend, float* c) {
  if (multiply_by_sgemm(threads, m, n, k, a, b, addend, c)) return DONE;
  threads = team(threads, m * n * k / 16);
  i64 across = 1, best = INT64_MAX;
  for (i64 split = 1; split <= threads; split++) {
    if (threads % split) continue;
    i64 rows = parts(m, threads / split), columns = round_up(parts(n, split), TILE_COLUMNS);
    // A thread's arithmetic, its packing of B, and its passes over A.
    i64 cost = rows * columns + 12 * columns + 4 * rows * parts(columns, BLOCK_FLOATS / BLOCK_DEPTH);
    // The operations around a layer's matmul share out rows, which then stay in one core's cache.
    if (split > 1 && !is_transposed(a) && k * n <= 1 << 20) cost += cost / 20;
    if (cost < best) best = cost, across = split;
  }
  i64 rows = parts(m, threads / across), columns = round_up(parts(n, across), TILE_COLUMNS);
  int status = DONE;
#pragma omp parallel for num_threads(threads) reduction(| : status)
  for (i64 part = 0; part < threads; part++) {
    i64 i = part / across * rows, j = part % across * columns;
    status |= multiply_alone(least(rows, m - i), least(columns, n - j), k, a.from(i, 0), b.from(0, j),
                             addend.from(i, j), c + i * n + j, n);
  }
  return status;
}

static void sum_columns(i64 threads, i64 m, i64 n, const float* x, float* sums) {
  threads = team(threads, m * n / 4);
  i64 width = round_up(parts(n, threads), LINE);
#pragma omp parallel for num_threads(threads)
  for (i64 j = 0; j < n; j += width) {
    i64 columns = least(width, n - j);
    memset(sums + j, 0, columns * sizeof(float));
    for (i64 first = 0; first < m; first += 8)
      each(columns, [&](i64 at, i64 count) {
        vec total = {};
        for (i64 i = first; i < least(first + 8, m); i++) total += load(x + i * n + j + at, count);
        store(sums + j + at, load(sums + j + at, count) + total, count);
      });
  }
}

KERNEL multiply_into(i64 threads, i64 m, i64 n, i64 k, const float* a, i64 a_row, i64 a_column,
                     const float* b, i64 b_row, i64 b_column, const float* addend, float* c) {
  return multiply(threads, m, n, k, {a, a_row, a_column}, {b, b_row, b_column}, {addend, n}, c);
}

KERNEL linear_forward(i64 threads, i64 rows, i64 outputs, i64 inputs, const float* x, const float* weight,
                      const float* bias, float* y) {
  return multiply(threads, rows, outputs, inputs, {x, inputs, 1}, {weight, 1, inputs}, {bias, 0}, y);
}

KERNEL linear_backward(i64 threads, i64 rows, i64 outputs, i64 inputs, const float* x, const float* weight,
                       const float* dy, float* dx, float* dweight, float* dbias) {
  int status = DONE;
  if (dbias) sum_columns(threads, rows, outputs, dy, dbias);
  if (dweight)
    status |= multiply(threads, outputs, inputs, rows, {dy, 1, outputs}, {x, inputs, 1}, {}, dweight);
  if (dx) status |= multiply(threads, rows, inputs, outputs, {dy, outputs, 1}, {weight, inputs, 1}, {}, dx);
  return status;
}
