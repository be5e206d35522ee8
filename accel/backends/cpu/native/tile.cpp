#include "tile.h"

template <int ROWS, int PANELS = 1>
static void whole_tile(i64 depth, const Matrix& a, const float* panel, const Addend& addend, float* c,
                       i64 c_step) {
  constexpr int VECTORS = 2 * PANELS;
  vec sums[ROWS][VECTORS] = {};
  const float* column = a.data;
  const i64 row_step = a.row_step, column_step = a.column_step, panel_step = depth * TILE_COLUMNS;
#pragma GCC unroll 6
  for (int i = 0; i < ROWS; i++)
#pragma GCC unroll 4
    for (int j = LANES; j <= VECTORS * LANES; j += LANES)
      if (j % 16 == 0 || j == VECTORS * LANES) __builtin_prefetch(c + i * c_step + j - 1, 1);
#pragma GCC unroll 4
  for (i64 k = 0; k < depth; k++, column += column_step, panel += TILE_COLUMNS) {
    vec b[VECTORS];
#pragma GCC unroll 4
    for (int j = 0; j < VECTORS; j++) b[j] = load(panel + j / 2 * panel_step + j % 2 * LANES);
#pragma GCC unroll 6
    for (int i = 0; i < ROWS; i++) {
      vec x = splat(column[i * row_step]);
#pragma GCC unroll 4
      for (int j = 0; j < VECTORS; j++) sums[i][j] += x * b[j];
    }
  }
  if (addend.data)
#pragma GCC unroll 6
    for (int i = 0; i < ROWS; i++)
#pragma GCC unroll 4
      for (int j = 0; j < VECTORS; j++) sums[i][j] += load(addend.data + i * addend.row_step + j * LANES);
#pragma GCC unroll 6
  for (int i = 0; i < ROWS; i++)
#pragma GCC unroll 4
    for (int j = 0; j < VECTORS; j++) store(c + i * c_step + j * LANES, sums[i][j]);
}

void wide_tile(i64 rows, i64 columns, i64 depth, const Matrix& a, const float* panels, const Addend& addend,
               float* c, i64 c_step) {
  static constexpr decltype(&whole_tile<1>) by_rows[] = {
      whole_tile<1, WIDE_PANELS>, whole_tile<2, WIDE_PANELS>, whole_tile<3, WIDE_PANELS>,
      whole_tile<4, WIDE_PANELS>, whole_tile<5, WIDE_PANELS>, whole_tile<6, WIDE_PANELS>};
  if (columns >= WIDE_COLUMNS) return by_rows[least(rows, TILE_ROWS) - 1](depth, a, panels, addend, c, c_step);
  for (i64 j = 0; j < columns; j += TILE_COLUMNS)
    tile(rows, columns - j, depth, a, panels + j * depth, addend.from(0, j), c + j, c_step);
}

void tile(i64 rows, i64 columns, i64 depth, const Matrix& a, const float* panel, const Addend& addend,
          float* c, i64 c_step) {
  static constexpr decltype(&whole_tile<1>) by_rows[] = {whole_tile<1>, whole_tile<2>, whole_tile<3>,
                                                         whole_tile<4>, whole_tile<5>, whole_tile<6>};
  if (columns >= TILE_COLUMNS) return by_rows[least(rows, TILE_ROWS) - 1](depth, a, panel, addend, c, c_step);
  float edge[TILE_ROWS][TILE_COLUMNS];
  rows = least(rows, TILE_ROWS);
  by_rows[rows - 1](depth, a, panel, {}, edge[0], TILE_COLUMNS);
  for (i64 i = 0; i < rows; i++)
    for (i64 j = 0; j < columns; j++)
      c[i * c_step + j] = addend.data ? edge[i][j] + *addend.from(i, j).data : edge[i][j];
}

typedef float eight __attribute__((vector_size(32)));
#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
typedef int picks __attribute__((vector_size(32)));
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, picks{__VA_ARGS__})
#endif

INLINE void transpose_square(const float* from, i64 from_step, float* to) {
  eight r[8], t[8];
#pragma GCC unroll 8
  for (int i = 0; i < 8; i++) memcpy(r + i, from + i * from_step, sizeof(eight));
#pragma GCC unroll 4
  for (int i = 0; i < 8; i += 2) {
    t[i] = SHUFFLE(r[i], r[i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
    t[i + 1] = SHUFFLE(r[i], r[i + 1], 2, 10, 3, 11, 6, 14, 7, 15);
  }
#pragma GCC unroll 4
  for (int i = 0; i < 4; i++) {
    int first = i / 2 * 4 + i % 2;
    r[2 * i] = SHUFFLE(t[first], t[first + 2], 0, 1, 8, 9, 4, 5, 12, 13);
    r[2 * i + 1] = SHUFFLE(t[first], t[first + 2], 2, 3, 10, 11, 6, 7, 14, 15);
  }
#pragma GCC unroll 4
  for (int i = 0; i < 4; i++) {
    eight low = SHUFFLE(r[i], r[i + 4], 0, 1, 2, 3, 8, 9, 10, 11);
    eight high = SHUFFLE(r[i], r[i + 4], 4, 5, 6, 7, 12, 13, 14, 15);
    memcpy(to + i * TILE_COLUMNS, &low, sizeof(eight));
    memcpy(to + (i + 4) * TILE_COLUMNS, &high, sizeof(eight));
  }
}

void pack_panels(const Matrix& source, i64 depth, i64 columns, float* panels) {
  const Matrix b = source;
  i64 whole = columns / TILE_COLUMNS * TILE_COLUMNS, copied = 0;
  if (b.column_step == 1) {
    copied = depth;
    // Eight rows at a time keep several reads in flight and the writes in runs.
    for (i64 first = 0; first < depth; first += 8)
      for (i64 j = 0; j < whole; j += TILE_COLUMNS)
        for (i64 k = first; k < least(first + 8, depth); k++) {
          __builtin_prefetch(b.from(k + 8, j).data);
          store(panels + j * depth + k * TILE_COLUMNS, load(b.from(k, j).data));
          store(panels + j * depth + k * TILE_COLUMNS + LANES, load(b.from(k, j + LANES).data));
        }
  } else if (b.row_step == 1) {
    copied = depth / 8 * 8;
    for (i64 j = 0; j < whole; j += 8) {
      float* part = panels + (j - j % TILE_COLUMNS) * depth + j % TILE_COLUMNS;
      for (i64 k = 0; k < copied; k += 8) {
        for (i64 i = 0; i < 4; i++) __builtin_prefetch(b.from(k, j + 8 + (k & 8) / 2 + i).data);
        transpose_square(b.from(k, j).data, b.column_step, part + k * TILE_COLUMNS);
      }
    }
  }
  for (i64 j = 0; j < columns; j += TILE_COLUMNS)
    for (i64 k = j < whole ? copied : 0; k < depth; k++)
      for (i64 i = 0; i < TILE_COLUMNS; i++)
        panels[j * depth + k * TILE_COLUMNS + i] = j + i < columns ? *b.from(k, j + i).data : 0;
}
