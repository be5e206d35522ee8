// The register tile that matmuls and attention are built from, and the packing of its operands.
#pragma once
#include "vector.h"

// Twelve accumulators, two vectors of B and a broadcast of A fit AVX2's sixteen registers.
constexpr i64 TILE_ROWS = 6, TILE_COLUMNS = 2 * LANES;
// AVX-512 has thirty-two, which hold two tiles side by side.
constexpr i64 WIDE_PANELS = LANES == 16 ? 2 : 1, WIDE_COLUMNS = WIDE_PANELS * TILE_COLUMNS;

struct Matrix {
  const float* data;
  i64 row_step, column_step;
  Matrix from(i64 row, i64 column) const {
    return {data + row * row_step + column * column_step, row_step, column_step};
  }
  Matrix transposed() const { return {data, column_step, row_step}; }
};

// What a matmul is added to: rows of a matrix, one row repeated (step 0), or nothing (null).
struct Addend {
  const float* data;
  i64 row_step;
  Addend from(i64 row, i64 column) const { return {data ? data + row * row_step + column : data, row_step}; }
};

// c [rows, columns] = addend + a [rows, depth] @ panel [depth, TILE_COLUMNS], for one tile's worth or less.
void tile(i64 rows, i64 columns, i64 depth, const Matrix& a, const float* panel, const Addend& addend,
          float* c, i64 c_step);

// The same for up to WIDE_COLUMNS, from panels that are `depth` deep.
void wide_tile(i64 rows, i64 columns, i64 depth, const Matrix& a, const float* panels, const Addend& addend,
               float* c, i64 c_step);

// Copy b [depth, columns] into panels [depth, TILE_COLUMNS], one after another and padded with zeros.
void pack_panels(const Matrix& b, i64 depth, i64 columns, float* panels);
