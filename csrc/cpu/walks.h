// How one CPU thread goes through a chunk, or through a tile.
#pragma once

#include "core/apply.h"
#include "core/tile.h"
#include "cpu/reduce.h"

namespace fusedopt {

// Arithmetic fills the window in which a core looks for loads. Further ahead than this, prefetches
// compete with the hardware's own.
constexpr int kPrefetchElements = 128;

// The hardware does not foresee the jump from one row of a tile to the next.
constexpr int kPrefetchRows = 4;

// For each term, a running result in each of `kLaneCount` lanes.
template <class Stage, int kLaneCount>
class Totals {
 public:
  FUSEDOPT_INLINE explicit Totals(int size)
      : packs_(lanes_in_use(size, kWidth, kLaneCount) / kWidth) {
    for (int term = 0; term < Stage::kTerms; ++term) {
      for (int pack = 0; pack < packs_; ++pack) lanes_[term][pack] = Floats{};
    }
  }

  FUSEDOPT_INLINE void take(int pack, const Floats* terms) {
    FUSEDOPT_UNROLL
    for (int term = 0; term < Stage::kTerms; ++term) {
      lanes_[term][pack] = combine(is_peak<Stage>(term), lanes_[term][pack], terms[term]);
    }
  }

  FUSEDOPT_INLINE Floats& of(int term, int pack) { return lanes_[term][pack]; }

  FUSEDOPT_INLINE float across(int term) const {
    constexpr int kMost = kLaneCount / kWidth;
    const auto reduce = is_peak<Stage>(term) ? in_pairs<true, kMost> : in_pairs<false, kMost>;
    return reduce(lanes_[term], packs_);
  }

 private:
  int packs_;
  Floats lanes_[Stage::kTerms > 0 ? Stage::kTerms : 1][kLaneCount / kWidth];
};

template <class Stage>
FUSEDOPT_INLINE void walk_chunk(const Frame& frame, Format format, int64_t row, int64_t number) {
  const Tensor<Stage> tensor(frame, row);
  const Chunk chunk(frame.row(row), number);
  Totals<Stage, kLanes> totals(chunk.size);

  const auto visit = [&](unsigned pack, int count) __attribute__((always_inline)) {
    const Span span{chunk.first + pack * kWidth, count};
    Packs<Stage::kTerms> terms;
    tensor.prefetch_inputs(format, span.first + kPrefetchElements);
    tensor.update(format, span, tensor.fetch_inputs(format, span), nullptr, terms);
    totals.take(pack % (kLanes / kWidth), terms);
  };
  const int whole = chunk.size / kWidth, rest = chunk.size % kWidth;
  for (int pack = 0; pack < whole; ++pack) visit(pack, kWidth);
  if (rest > 0) visit(whole, rest);

  for (int term = 0; term < Stage::kSums; ++term)
    frame.partials_of(term)[number] = totals.across(term);
}

template <class Stage>
FUSEDOPT_INLINE void walk_tile(const Frame& frame, Format format, int64_t row, int64_t number) {
  const Tensor<Stage> tensor(frame, row);
  const Tile<Stage> tile(frame.row(row), number);
  Totals<Stage, kTileColumns> totals(tile.width());

  Packs<Stage::kLineInputs> lines[kTileColumns / kWidth];
  for (int x = 0; x < tile.width(); x += kWidth) tile.load_column_inputs(x, lines[x / kWidth]);

  const int whole = tile.width() / kWidth, rest = tile.width() % kWidth;
  for (int y = 0; y < tile.height(); ++y) {
    // Past the last row comes the tile to the right.
    const int below = y + kPrefetchRows - tile.height();
    const Span ahead = below < 0 ? tile.span(y + kPrefetchRows, 0) : tile.span(below, kTileColumns);
    const auto visit = [&](int pack, int count) __attribute__((always_inline)) {
      const Span span{tile.span(y, pack * kWidth).first, count};
      Packs<Stage::kTerms> terms;
      tensor.prefetch_inputs(format, ahead.first + pack * kWidth);
      tile.load_row_inputs(y, lines[pack]);
      tensor.update(format, span, tensor.fetch_inputs(format, span), lines[pack], terms);
      FUSEDOPT_UNROLL
      for (int term = 0; term < Stage::kTerms; ++term) {
        if (tile.is_row_term(term)) totals.of(term, pack) = Floats{};
      }
      totals.take(pack, terms);
    };
    for (int pack = 0; pack < whole; ++pack) visit(pack, kWidth);
    if (rest > 0) visit(whole, rest);

    FUSEDOPT_UNROLL
    for (int term = 0; term < Stage::kTerms; ++term) {
      if (tile.is_row_term(term)) tile.store_row_partial(term, y, totals.across(term));
    }
  }

  for (int term = 0; term < Stage::kTerms; ++term) {
    if (term < Stage::kSums) {
      frame.partials_of(term)[number] = totals.across(term);
    } else if (!tile.is_row_term(term)) {
      for (int x = 0; x < tile.width(); x += kWidth) {
        tile.store_column_partials(term, x, totals.of(term, x / kWidth));
      }
    }
  }
}

}  // namespace fusedopt
