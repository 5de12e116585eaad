// How one CPU thread goes through a chunk, or through a strip of tiles.
#pragma once

#include "core/apply.h"
#include "core/tile.h"
#include "cpu/blocks.h"
#include "cpu/formats.h"
#include "cpu/reduce.h"

namespace fusedopt {

// How many elements ahead a kernel prefetches. The rule's arithmetic fills the core's out-of-order
// window, so the core would not reach the next loads early by itself. A longer distance than this
// competes with the hardware's prefetcher.
template <bool kEightBit>
constexpr int kPrefetchElements = kEightBit ? kRun : 128;

// A thread takes this many tiles side by side, row by row. The row of one tile is a quarter of a
// page, which is too short a run for the hardware's prefetcher.
constexpr int kStripTiles = 4;

// Prefetches `span` of each input. It may lie past the tensor's end, because a prefetch never
// faults.
template <class Stage, bool kEightBit>
FUSEDOPT_INLINE void prefetch(const Tensor<Stage, kEightBit>& tensor, Format format, Span span) {
  constexpr int kCacheLine = 64;
  tensor.for_each_input(format, span, [](const void* address, int bytes) FUSEDOPT_INLINE_LAMBDA {
    for (int at = 0; at < bytes; at += kCacheLine) {
      __builtin_prefetch(static_cast<const char*>(address) + at);
    }
  });
}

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

  FUSEDOPT_INLINE void take(int term, int pack, Floats values) {
    lanes_[term][pack] = combine(is_peak<Stage>(term), lanes_[term][pack], values);
  }

  FUSEDOPT_INLINE Floats& of(int term, int pack) { return lanes_[term][pack]; }

  // Reduces `kCount` lanes of `term`, from lane `first` on, to one number.
  template <int kCount = kLaneCount>
  FUSEDOPT_INLINE float across(int term, int first = 0) const {
    constexpr int kMost = kCount / kWidth;
    const auto reduce = is_peak<Stage>(term) ? in_pairs<true, kMost> : in_pairs<false, kMost>;
    return reduce(lanes_[term] + first / kWidth, packs_);
  }

 private:
  int packs_;
  Floats lanes_[Stage::kTerms > 0 ? Stage::kTerms : 1][kLaneCount / kWidth];
};

// Updates `run` pack by pack. `evaluate` is as in `walk_chunk`.
template <class Stage, bool kEightBit, class Evaluate>
FUSEDOPT_INLINE void update_run(const Tensor<Stage, kEightBit>& tensor, Format format, Span run,
                                Evaluate evaluate) {
  const auto update = [&](unsigned offset, int count) FUSEDOPT_INLINE_LAMBDA {
    const Span span{run.first + offset, count, run.is_regular};
    prefetch(tensor, format, {span.first + kPrefetchElements<kEightBit>, 1});
    Floats x[Stage::kSlots] = {};
    evaluate(format, span, Place::at(offset), x);
    tensor.save(format, span, x);
  };
  int done = 0;
  for (; done + kWidth <= run.count; done += kWidth) update(done, kWidth);
  if (done < run.count) update(done, run.count - done);
}

// Updates a regular run in a format that is a constant. Rounding would wait behind the rule's
// division and square root, and fill the core's scheduler. So where rounding is much of the work,
// it gets a second loop, in which no instruction waits for long.
template <class Stage, bool kEightBit, class Evaluate>
FUSEDOPT_INLINE void update_regular_run(const Tensor<Stage, kEightBit>& tensor, Format format,
                                        Span run, Evaluate evaluate) {
  if (!kEightBit && !rounds_at_random(format)) return update_run(tensor, format, run, evaluate);
  Floats results[kRun / kWidth][Stage::kSlots];
  for (int block = 0; block < kRun / kBlock; ++block) {
    prefetch(tensor, format, {run.first + kRun + block * kBlock, kBlock});
#pragma GCC unroll 4
    for (int i = 0; i < kBlockPacks; ++i) {
      const int pack = block * kBlockPacks + i;
      Floats x[Stage::kSlots] = {};
      evaluate(format, {run.first + pack * kWidth, kWidth, true}, {block, i}, x);
      FUSEDOPT_UNROLL
      for (int slot = 0; slot < Stage::kSlots; ++slot) {
        if (tensor.saves(slot)) results[pack][slot] = x[slot];
      }
    }
  }
#pragma GCC unroll 4
  for (int pack = 0; pack < kRun / kWidth; ++pack) {
    tensor.save(format, {run.first + pack * kWidth, kWidth, true}, results[pack]);
  }
}

template <class Stage, class Formats, bool kEightBit>
FUSEDOPT_INLINE void walk_chunk(const KernelArgs& args, int64_t row, int64_t number) {
  const Tensor<Stage, kEightBit> tensor(args, row);
  Blocks<Stage, kEightBit> blocks;
  const bool is_short = kEightBit && args.has_short_blocks;
  const Chunk chunk(args.row(row), number);
  Totals<Stage, kLanes> totals(chunk.size);

  // Returns a function that runs the stage on one pack, and leaves the new values in `x`.
  const auto evaluate = [&](bool in_short_blocks) FUSEDOPT_INLINE_LAMBDA {
    return [&, in_short_blocks](Format format, Span span, Place place,
                                Floats* x) FUSEDOPT_INLINE_LAMBDA {
      Packs<Stage::kTerms> terms;
      const auto fetched = tensor.fetch_inputs(format, span);
      tensor.evaluate(format, span, fetched, nullptr, terms, blocks.at(place, in_short_blocks), x);
      const int pack = uint64_t(span.first) % kLanes / kWidth;
      FUSEDOPT_UNROLL
      for (int i = 0; i < Stage::kSums; ++i) totals.take(i, pack, terms[i]);
    };
  };

  // Nearly every run of a large model is regular, and so needs no test of an edge or of a gap. A
  // test for short blocks would cost a tenth of the time, so those have a loop of their own.
  int start = 0;
  const auto walk_regular_runs = [&](bool in_short_blocks) FUSEDOPT_INLINE_LAMBDA {
    for (; start + kRun <= chunk.size; start += kRun) {
      const Span run{chunk.first + start, kRun, true};
      blocks.begin(tensor, run, in_short_blocks);
      in_fixed_format(Formats{}, args, [&](Format format) FUSEDOPT_INLINE_LAMBDA {
        update_regular_run(tensor, format, run, evaluate(in_short_blocks));
      });
      blocks.finish(tensor, run, in_short_blocks);
    }
  };
  if (has_fixed_format<Stage>(Formats{}, args) && !tensor.has_gaps()) {
    is_short ? walk_regular_runs(true) : walk_regular_runs(false);
  }
  for (; start < chunk.size; start += kRun) {
    const Span run{chunk.first + start, at_most(kRun, chunk.size - start)};
    blocks.begin(tensor, run, is_short);
    update_run(tensor, format_of<Stage, Last<Formats>>(args), run, evaluate(is_short));
    blocks.finish(tensor, run, is_short);
  }

  for (int term = 0; term < Stage::kSums; ++term)
    args.partials_of(term)[number] = totals.across(term);
}

// The call for a strip's first tile processes the whole strip. The calls for its other tiles return
// at once.
template <class Stage, class Formats, bool kEightBit>
FUSEDOPT_INLINE void walk_strip(const KernelArgs& args, int64_t row, int64_t number) {
  constexpr int kStripColumns = kStripTiles * kTileColumns;
  const Tile<Stage, kStripTiles> strip(args.row(row), number);
  if (!strip.starts_strip()) return;
  const Tensor<Stage, kEightBit> tensor(args, row);
  Blocks<Stage, kEightBit> blocks;
  const bool is_short = kEightBit && args.has_short_blocks;
  const int width = strip.width();
  Totals<Stage, kStripColumns> totals(width);

  Packs<Stage::kLineInputs> column_inputs[kStripColumns / kWidth];
  for (int x = 0; x < width; x += kWidth) strip.load_column_inputs(x, column_inputs[x / kWidth]);

  for (int y = 0; y < strip.height(); ++y) {
    Packs<Stage::kLineInputs> lines = {};
    strip.load_row_inputs(y, lines);
    const int64_t start = strip.span(y, 0).first;
    for (int left = 0; left < width; left += kTileColumns) {
      const int end = at_most(left + kTileColumns, width);
      const int64_t ahead = end < width ? start + kTileColumns : strip.span(y + 1, 0).first - left;
      // A row's sum must be added in pairs, so `totals` keeps all its terms. A peak is the same in
      // any order, so one running pack is enough.
      Packs<Stage::kTerms> row_peaks = {};
      const auto visit = [&](Format format, unsigned x, int count) FUSEDOPT_INLINE_LAMBDA {
        const Span span{start + x, count};
        Packs<Stage::kTerms> terms;
        FUSEDOPT_UNROLL
        for (int i = 0; i < Stage::kLineInputs; ++i) {
          if (!strip.along_rows(i)) lines[i] = column_inputs[x / kWidth][i];
        }
        prefetch(tensor, format, {ahead + x, 1});
        tensor.update(format, span, tensor.fetch_inputs(format, span), lines, terms,
                      blocks.at(Place::at(x - left), is_short));
        FUSEDOPT_UNROLL
        for (int i = 0; i < Stage::kTerms; ++i) {
          if (!strip.is_row_term(i)) {
            totals.take(i, x / kWidth, terms[i]);
          } else if (is_peak<Stage>(i)) {
            row_peaks[i] = combine(true, row_peaks[i], terms[i]);
          } else {
            totals.of(i, x / kWidth) = terms[i];
          }
        }
      };
      int x = left;
      const Span run{start + left, end - left};
      blocks.begin(tensor, run, is_short);
      specialised<Stage>(Formats{}, args, [&](Format format) FUSEDOPT_INLINE_LAMBDA {
        for (; x + kWidth <= end; x += kWidth) visit(format, x, kWidth);
      });
      // With 8-bit state, a row has whole blocks, so only a pack wider than a block can be cut.
      if ((!kEightBit || kWidth > kShortBlock) && x < end)
        visit(Last<Formats>::of(args), x, end - x);
      blocks.finish(tensor, run, is_short);

      FUSEDOPT_UNROLL
      for (int i = 0; i < Stage::kTerms; ++i) {
        if (!strip.is_row_term(i)) continue;
        const float partial = is_peak<Stage>(i) ? in_pairs<true, 1>(&row_peaks[i], 1)
                                                : totals.template across<kTileColumns>(i, left);
        strip.store_row_partial(i, y, left, partial);
      }
    }
  }

  for (int i = 0; i < Stage::kTerms; ++i) {
    if (i < Stage::kSums) {
      for (int left = 0; left < width; left += kTileColumns) {
        args.partials_of(i)[number + left / kTileColumns] =
            totals.template across<kTileColumns>(i, left);
      }
    } else if (!strip.is_row_term(i)) {
      for (int x = 0; x < width; x += kWidth)
        strip.store_column_partials(i, x, totals.of(i, x / kWidth));
    }
  }
}

template <class Stage, class Formats>
FUSEDOPT_INLINE void walk(const KernelArgs& args, int64_t row, int64_t number) {
  constexpr bool kEightBit = kTakesCodes<Stage, Last<Formats>>;
  if constexpr (Stage::kWalk == Walk::kTiles) {
    walk_strip<Stage, Formats, kEightBit>(args, row, number);
  } else {
    walk_chunk<Stage, Formats, kEightBit>(args, row, number);
  }
}

}  // namespace fusedopt
