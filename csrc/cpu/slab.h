// A slab's buffers on one thread's stack, and how that thread moves values between them.
#pragma once

#include <type_traits>

#include "core/slab.h"
#include "cpu/formats.h"
#include "cpu/reduce.h"

namespace fusedopt {

// The unnamed namespace lets the compiler drop all this from a library that has no slabs.
namespace {

// Calls `visit(side)`, with a compile-time constant if the side is 1, 2 or 3. Those are the usual
// sides of convolution kernels, and the compiler can then unroll their loops.
template <class Visit>
FUSEDOPT_INLINE void with_constant(int side, Visit visit) {
  if (side == 1) return visit(std::integral_constant<int, 1>{});
  if (side == 2) return visit(std::integral_constant<int, 2>{});
  if (side == 3) return visit(std::integral_constant<int, 3>{});
  visit(side);
}

// Prefetches the next slab. A pass alternates between loading and computing, so by itself it would
// leave memory idle half the time. Each load therefore calls `expect` with the range that the next
// slab will need, and each turn of a loop over packs prefetches one cache line of those ranges.
class Lookahead {
 public:
  FUSEDOPT_INLINE void expect(const void* start, int bytes) {
    const char* first = static_cast<const char*>(start);
    ranges_[added_++ % kRanges] = {first, first + bytes};
    if (added_ - taken_ > kRanges) ++taken_;
  }

  FUSEDOPT_INLINE void prefetch_some() {
    if (current_.first >= current_.end) {
      if (taken_ == added_) return;
      current_ = ranges_[taken_++ % kRanges];
    }
    // Prefetch into the second-level cache, because the buffers fill the first.
    __builtin_prefetch(current_.first, 0, 2);
    current_.first += kCacheLine;
  }

 private:
  static constexpr unsigned kRanges = 4, kCacheLine = 64;
  struct Range {
    const char *first, *end;
  } current_, ranges_[kRanges];
  unsigned added_, taken_;
};

thread_local Lookahead own_lookahead;

class Buffers {
 public:
  FUSEDOPT_INLINE Buffers() : spare_(memory_[kSlabBuffers]) {
    for (int buffer = 0; buffer < kSlabBuffers; ++buffer) buffers_[buffer] = memory_[buffer];
  }

  FUSEDOPT_INLINE float* operator[](int buffer) const { return buffers_[buffer]; }
  static FUSEDOPT_INLINE void wait() {}
  FUSEDOPT_INLINE void expect(const void* start, int bytes) { lookahead_.expect(start, bytes); }

  template <class Visit>
  FUSEDOPT_INLINE void for_each_pack(int count, Visit visit) {
    const int rest = count % kWidth, whole = count - rest;
    for (int offset = 0; offset < whole; offset += kWidth) {
      lookahead_.prefetch_some();
      visit(offset, kWidth);
    }
    if (rest > 0) visit(whole, rest);
  }

  static FUSEDOPT_INLINE Floats read(const float* buffer, int offset) {
    return fusedopt::read<Floats>(buffer + offset, kWidth);
  }

  static FUSEDOPT_INLINE void write(float* buffer, int offset, Floats values) {
    fusedopt::write(buffer + offset, kWidth, values);
  }

  static FUSEDOPT_INLINE void clear_after(float* buffer, int count) {
    for (int offset = count; offset < kSlab; offset += kWidth) write(buffer, offset, Floats{});
  }

  void load(int target, const float* array, Span span) {
    float* to = buffers_[target];
    expect(array + span.first + span.count, span.count * sizeof(float));
    for_each_pack(span.count, [&](int offset, int count) FUSEDOPT_INLINE_LAMBDA {
      write(to, offset, as_floats(load32(array + span.first + offset, count)));
    });
  }

  void store(int source, float* array, Span span) {
    std::memcpy(array + span.first, buffers_[source], span.count * sizeof(float));
  }

  // Gives each element the value of its line, for lines that are not local. The values repeat along
  // the slab, so this writes one period, and then doubles the filled part by copying.
  void gather(int target, Lines lines) {
    float* to = buffers_[target];
    int filled = 0;
    for (int line = 0; line < lines.size; ++line) {
      for (int i = 0; i < lines.inner; ++i) to[filled++] = lines.values[line];
    }
    for (; filled < kSlab; filled *= 2) {
      std::memcpy(to + filled, to, at_most(filled, kSlab - filled) * sizeof(float));
    }
  }

  // Gives each element the value of its local line. A row is written four floats at a time, and the
  // next row overwrites whatever spills past its end.
  void spread(int target, int source, const Slab& slab, Per lines) {
    const float* from = buffers_[source];
    const int rows = slab.span(Per::kRow).count;
    float* to = spare_;
    if ((lines == Per::kRow ? slab.width : slab.height) == 1) {
      if (target == source) return;
      std::memcpy(to, from, kSlab * sizeof(float));
    } else if (lines == Per::kRow) {
      with_constant(slab.width, [&](auto width) FUSEDOPT_INLINE_LAMBDA {
        FUSEDOPT_UNROLL
        for (int row = 0; row < rows; ++row, to += width) {
          for (int x = 0; x < width; x += kQuad) fusedopt::write(to + x, kQuad, from[row] - Quad{});
        }
      });
    } else {
      with_sides(slab, [&](auto height, auto width) FUSEDOPT_INLINE_LAMBDA {
        for (int top = 0; top < rows; top += height, from += width) {
          for (int y = 0; y < height; ++y, to += width) {
            for (int x = 0; x < width; x += kQuad) fusedopt::write(to + x, kQuad, quad(from + x));
          }
        }
      });
    }
    take_spare(target);
  }

  void accumulate(bool is_peak, int lanes, int source, Span span) {
    if (span.first % kChunk == 0) clear_after(buffers_[lanes], 0);
    float* totals = buffers_[lanes] + span.first % kLanes;
    const float* from = buffers_[source];
    for (int offset = 0; offset < span.count; offset += kWidth) {
      write(totals, offset, combine(is_peak, read(totals, offset), read(from, offset)));
    }
  }

  void reduce_columns(bool is_peak, int buffer, const Slab& slab) {
    if (slab.height == 1) return;
    (is_peak ? down_columns<true> : down_columns<false>)(buffers_[buffer], spare_, slab);
    take_spare(buffer);
  }

  void reduce_rows(bool is_peak, int buffer, int rows, int width) {
    (is_peak ? along_rows<true> : along_rows<false>)(buffers_[buffer], rows, width);
  }

  void reduce_all(bool is_peak, int buffer) { reduce_rows(is_peak, buffer, 1, kSlab); }

 private:
  static FUSEDOPT_INLINE Quad quad(const float* from) { return fusedopt::read<Quad>(from, kQuad); }

  template <class Visit>
  static FUSEDOPT_INLINE void with_sides(const Slab& slab, Visit visit) {
    with_constant(slab.height, [&](auto height) FUSEDOPT_INLINE_LAMBDA {
      with_constant(slab.width, [&](auto width) FUSEDOPT_INLINE_LAMBDA { visit(height, width); });
    });
  }

  // An instruction that cannot work in place writes to the spare buffer, and then calls this to
  // swap the spare with its target.
  FUSEDOPT_INLINE void take_spare(int buffer) {
    float* const old = buffers_[buffer];
    buffers_[buffer] = spare_, spare_ = old;
  }

  // Reduces each column of each tile. A column is a chain of dependent additions, so several tiles
  // are processed together, to let the core overlap their chains.
  template <bool kIsPeak>
  static void down_columns(const float* from, float* to, const Slab& slab) {
    constexpr int kTogether = 8;
    const int tiles = slab.span(Per::kTile).count;
    with_sides(slab, [&](auto height, auto width) FUSEDOPT_INLINE_LAMBDA {
      const auto reduce = [&](int first, auto together) FUSEDOPT_INLINE_LAMBDA {
        constexpr int count = together;
        // Right to left, so that what spills past a tile's last column is overwritten afterwards.
        for (int x = (width - 1) / kQuad * kQuad; x >= 0; x -= kQuad) {
          const float* top = from + first * height * width + x;
          Quad totals[kTogether];
          FUSEDOPT_UNROLL
          for (int i = 0; i < count; ++i) totals[i] = quad(top + i * height * width);
          for (int y = 1; y < height; ++y) {
            FUSEDOPT_UNROLL
            for (int i = 0; i < count; ++i) {
              totals[i] = combine(kIsPeak, totals[i], quad(top + (i * height + y) * width));
            }
          }
          FUSEDOPT_UNROLL
          for (int i = 0; i < count; ++i) {
            fusedopt::write(to + (first + i) * width + x, kQuad, totals[i]);
          }
        }
      };
      int tile = 0;
      for (; tile + kTogether <= tiles; tile += kTogether) {
        reduce(tile, std::integral_constant<int, kTogether>{});
      }
      for (; tile < tiles; ++tile) reduce(tile, std::integral_constant<int, 1>{});
    });
  }

  // Reduces each row in place, to `values[row]`. Each round adds neighbours in pairs. If the width
  // is even, no pair straddles two rows, so the round can work on whole packs.
  template <bool kIsPeak>
  static void along_rows(float* values, int rows, int width) {
    for (; width > 1; width = (width + 1) / 2) {
      if (width % 2 == 0) {
        for (int i = 0; i < rows * width / 2; i += kWidth) {
          write(values, i, paired(kIsPeak, read(values, 2 * i), read(values, 2 * i + kWidth)));
        }
        continue;
      }
      with_constant(width, [&](auto odd) FUSEDOPT_INLINE_LAMBDA {
        float* to = values;
        for (const float* row = values; row < values + rows * odd; row += odd) {
          for (int x = 0; x + 1 < odd; x += 2) *to++ = combine(kIsPeak, row[x], row[x + 1]);
          *to++ = row[odd - 1];
        }
      });
    }
  }

  // Whole packs and quads are read and written, so each buffer has room after its last value.
  alignas(64) float memory_[kSlabBuffers + 1][kSlab + 32];
  float* buffers_[kSlabBuffers];
  float* spare_;
  Lookahead& lookahead_ = own_lookahead;
};

template <class Formats>
struct BuffersFor : Buffers {
  template <class Stage>
  __attribute__((noinline)) void run(const KernelArgs& args, int64_t row, const Slab& slab,
                                     const SlabInstruction& instruction) {
    specialised<Stage>(Formats{}, args, [&](Format format) FUSEDOPT_INLINE_LAMBDA {
      run_stage<Stage>(args, format, row, Slab(slab), instruction, *this);
    });
  }
};

template <class Formats, class... Stage>
FUSEDOPT_INLINE void walk_slab(const KernelArgs& args, SlabPass pass, int64_t row, int64_t number) {
  // 8-bit state never runs in slabs.
  if constexpr (!Last<Formats>::kEightBit) {
    BuffersFor<Formats> buffers;
    run_pass<Stage...>(args, pass, row, number, buffers);
  }
}

}  // namespace
}  // namespace fusedopt
