// Tiles, for stages in which elements are combined with the values of lines. A line is a row, a
// column, or one index of an axis.
//
// The tensor is seen as a stack of row-major matrices, cut into tiles of kTileRows by kTileColumns.
// Tiles are numbered through the table as chunks are. fusedopt/plan/tiles.py counts them.
#pragma once

#include "core/stage.h"
#include "core/storage.h"

namespace fusedopt {

// A record in a table that describes an array of floats, in which `size` counts the lines.
// Partial results have the shape [matrices][outer][size][inner]. An input has the shape
// [matrices][size], and column c of a matrix reads its line c / inner % size.
struct Lines {
  float* values;
  int64_t size, inner, outer;

  static FUSEDOPT_INLINE Lines at(Row row, int column) {
    return {static_cast<float*>(row.address(column)), row[column + 1], row[column + 2],
            row[column + 3]};
  }
};

static_assert(sizeof(Lines) == 8 * kLinesWords);

// The position of one tile in its tensor. With kAcross above 1, the object covers a strip: the tile
// together with its neighbours to the right.
template <class Stage, int kAcross = 1>
class Tile {
 public:
  FUSEDOPT_INLINE Tile(Row row, int64_t number) : row_(row) {
    rows_ = row[kShape], columns_ = row[kShape + 1];
    const int64_t down = (rows_ + kTileRows - 1) / kTileRows;
    const int64_t across = (columns_ + kTileColumns - 1) / kTileColumns;
    const int64_t own_number = number - row[kFirstChunk];
    band_ = own_number / across;
    matrix_ = band_ / down;
    top_ = (band_ - matrix_ * down) * kTileRows;
    left_ = (own_number - band_ * across) * kTileColumns;
    stripe_ = matrix_ * across + left_ / kTileColumns;
  }

  FUSEDOPT_INLINE int height() const { return at_most(kTileRows, rows_ - top_); }
  FUSEDOPT_INLINE int width() const { return at_most(kAcross * kTileColumns, columns_ - left_); }
  FUSEDOPT_INLINE bool starts_strip() const { return left_ % (kAcross * kTileColumns) == 0; }

  // The pack at row `y` and column `x` of the tile. Outside the matrix it is empty.
  FUSEDOPT_INLINE Span span(int y, int x) const {
    const int count = y < height() && x < width() ? at_most(kWidth, width() - x) : 0;
    return {(matrix_ * rows_ + top_ + y) * columns_ + left_ + x, count};
  }

  static FUSEDOPT_INLINE bool along_rows(int operand) { return Stage::kRowOperands >> operand & 1; }

  // A row term is reduced after each row. Sums and column terms accumulate down the whole tile.
  static FUSEDOPT_INLINE bool is_row_term(int term) {
    return term >= Stage::kSums && along_rows(operand_of(term));
  }

  FUSEDOPT_INLINE void load_row_inputs(int y, Floats* inputs) const {
    FUSEDOPT_UNROLL
    for (int i = 0; i < Stage::kLineInputs; ++i) {
      if (along_rows(i)) inputs[i] = splat(operand(i).values[matrix_ * rows_ + top_ + y]);
    }
  }

  FUSEDOPT_INLINE void load_column_inputs(int x, Floats* inputs) const {
    FUSEDOPT_UNROLL
    for (int i = 0; i < Stage::kLineInputs; ++i) {
      if (!along_rows(i)) inputs[i] = gather(operand(i), left_ + x, span(0, x).count);
    }
  }

  // Stores the partial result of row `y`. In a strip, column `x` selects the tile that it belongs
  // to.
  FUSEDOPT_INLINE void store_row_partial(int term, int y, int x, float partial) const {
    operand(operand_of(term)).values[(stripe_ + x / kTileColumns) * rows_ + top_ + y] = partial;
  }

  FUSEDOPT_INLINE void store_column_partials(int term, int x, Floats partials) const {
    float* to = operand(operand_of(term)).values + band_ * columns_ + left_ + x;
    store32(to, span(0, x).count, as_words(partials));
  }

 private:
  // After the slots, a row has the matrices' shape and then the operands of all stages.
  static constexpr int kShape = kParam + Stage::kSlots;

  static FUSEDOPT_INLINE int operand_of(int term) {
    return Stage::kLineInputs + term - Stage::kSums;
  }
  FUSEDOPT_INLINE Lines operand(int index) const {
    return Lines::at(row_, kShape + 2 + kLinesWords * (Stage::kFirstOperand + index));
  }

  FUSEDOPT_INLINE Floats gather(Lines lines, int64_t column, int count) const {
    const float* values = lines.values + matrix_ * lines.size;
    if (lines.size == columns_) return as_floats(load32(values + column, count));
    int64_t line = column / lines.inner % lines.size, repeats = column % lines.inner;
    Floats gathered = {};
    FUSEDOPT_UNROLL
    for (int lane = 0; lane < kWidth; ++lane) {
      gathered[lane] = values[line];
      if (++repeats == lines.inner) repeats = 0, line = line + 1 == lines.size ? 0 : line + 1;
    }
    return gathered;
  }

  Row row_;
  int64_t rows_, columns_, matrix_, top_, left_;
  // The indices of this tile's row of tiles and column of tiles, counted through the whole stack.
  int64_t band_, stripe_;
};

// The partial results of one line, one from each tile that the line crosses.
class LinePartials {
 public:
  FUSEDOPT_INLINE LinePartials(Row row, LineReduction reduction, int64_t line)
      : lines_(Lines::at(row, reduction.column)),
        stride_(lines_.size * lines_.inner),
        first_(lines_.values + line / lines_.size * lines_.outer * stride_ +
               line % lines_.size * lines_.inner),
        result_(static_cast<float*>(row.address(kParam + reduction.slot)) + line) {}

  // Calls `visit` with the line's partial results. They form `inner` runs of `outer` values, and
  // this takes every `step`th value of each run, from `start` on. With a start of 0 and a step of
  // 1, the order is the one that docs/numerics.md specifies.
  template <class Visit>
  FUSEDOPT_INLINE void for_each(int start, int step, Visit visit) const {
    for (int64_t run = 0; run < lines_.inner; ++run) {
      for_each_loaded(first_ + run, stride_, start, step, lines_.outer, visit);
    }
  }

  FUSEDOPT_INLINE float in_sequence(bool is_peak) const {
    double result = 0;
    for_each(0, 1, [&](float partial) FUSEDOPT_INLINE_LAMBDA {
      result = combine<double>(is_peak, result, partial);
    });
    return float(result);
  }

  FUSEDOPT_INLINE const Lines& lines() const { return lines_; }
  FUSEDOPT_INLINE const float* first() const { return first_; }
  FUSEDOPT_INLINE int64_t count() const { return lines_.inner * lines_.outer; }
  FUSEDOPT_INLINE void store_result(float result, int lines_on = 0) const {
    result_[lines_on] = result;
  }

 private:
  Lines lines_;
  int64_t stride_;
  const float* first_;
  float* result_;
};

}  // namespace fusedopt
