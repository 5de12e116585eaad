// A slab's buffers in shared memory, and how one block moves values between them.
#pragma once

#include "core/formats.h"
#include "core/slab.h"
#include "cuda/reduce.cuh"

namespace fusedopt {

// Maps an index to its place in a buffer, which has a word of padding after every 32. Without the
// padding, threads that read packs, or the columns of different tiles, would all hit the same few
// banks of shared memory.
FUSEDOPT_INLINE int padded(unsigned index) { return int(index + index / kWarpSize); }

static_assert(kSlab == kThreads * kWidth, "each thread has one pack of a slab");

static_assert((kSlabBuffers + 1) * kPaddedSlab * sizeof(float) <= 48 << 10,
              "a kernel gets more shared memory only if it asks for it beforehand");

// Divides by multiplying, which is exact for the indices and sizes within a slab.
struct Divisor {
  unsigned value, inverse;

  FUSEDOPT_INLINE explicit Divisor(unsigned by) : value(by), inverse((1u << 20) / by + 1) {}
  FUSEDOPT_INLINE unsigned quotient(unsigned index) const { return index * inverse >> 20; }
  FUSEDOPT_INLINE unsigned rest(unsigned index) const { return index - quotient(index) * value; }
};

static_assert(kSlab * kSlab <= 1 << 20, "the rounding of an inverse could reach the quotient");

template <class Storage>
class Buffers {
 public:
  // `memory` has room for `count` buffers and a spare one.
  FUSEDOPT_INLINE Buffers(float* memory, int count) : memory_(memory), spare_(count) {}

  FUSEDOPT_INLINE float* operator[](int buffer) const {
    return memory_ + int(places_ >> 4 * buffer & 15) * kPaddedSlab;
  }
  static FUSEDOPT_INLINE void wait() { __syncthreads(); }

  // Other blocks run while one waits for memory, so a GPU need not look ahead.
  static FUSEDOPT_INLINE void expect(const void*, int) {}

  template <class Stage>
  FUSEDOPT_INLINE void run(const KernelArgs& args, int64_t row, const Slab& slab,
                           const SlabInstruction& instruction) {
    run_stage<Stage>(args, format_of<Stage, Storage>(args), row, slab, instruction, *this);
  }

  template <class Visit>
  static FUSEDOPT_INLINE void for_each_pack(int count, Visit visit) {
    if (own_pack() < count) visit(own_pack(), min(kWidth, count - own_pack()));
  }

  static FUSEDOPT_INLINE Floats read(const float* buffer, int offset) {
    return each_lane([&](int i) { return buffer[padded(offset) + i]; });
  }

  static FUSEDOPT_INLINE void write(float* buffer, int offset, Floats values) {
    FUSEDOPT_UNROLL
    for (int i = 0; i < kWidth; ++i) buffer[padded(offset) + i] = values[i];
  }

  static FUSEDOPT_INLINE void clear_after(float* buffer, int count) {
    if (own_pack() >= count) write(buffer, own_pack(), 0.0f);
  }

  FUSEDOPT_INLINE void load(int target, const float* array, Span span) {
    for_each_pack(span.count, [&](int offset, int count) {
      write((*this)[target], offset, as_floats(load32(array + span.first + offset, count)));
    });
  }

  FUSEDOPT_INLINE void store(int source, float* array, Span span) {
    for_each_pack(span.count, [&](int offset, int count) {
      store32(array + span.first + offset, count, as_words(read((*this)[source], offset)));
    });
  }

  FUSEDOPT_INLINE void gather(int target, Lines lines) {
    const float* values = global<float>(lines.values);
    const Divisor inner(lines.inner), size(lines.size);
    fill(target, kSlab,
         [&](unsigned element) { return values[size.rest(inner.quotient(element))]; });
  }

  FUSEDOPT_INLINE void spread(int target, int source, const Slab& slab, Per lines) {
    if (target == source && (lines == Per::kRow ? slab.width : slab.height) == 1) return;
    const float* from = (*this)[source];
    const Divisor width(slab.width), area(slab.height * slab.width);
    fill(target, slab.size(), [&](unsigned element) {
      const unsigned column = area.quotient(element) * slab.width + width.rest(element);
      return from[padded(lines == Per::kRow ? width.quotient(element) : column)];
    });
  }

  FUSEDOPT_INLINE void accumulate(bool is_peak, int lanes, int source, Span span) {
    const int first_lane = int(span.first % kLanes), offset = own_pack() - first_lane;
    Floats totals = span.first % kChunk == 0 ? 0.0f : read((*this)[lanes], own_pack());
    if (0 <= offset && offset < span.count) {
      totals = combine(is_peak, totals, read((*this)[source], offset));
    }
    write((*this)[lanes], own_pack(), totals);
  }

  FUSEDOPT_INLINE void reduce_columns(bool is_peak, int buffer, const Slab& slab) {
    if (slab.height == 1) return;
    const float* from = (*this)[buffer];
    const Divisor width(slab.width);
    fill(buffer, slab.span(Per::kColumn).count, [&](unsigned column) {
      const unsigned top = column + width.quotient(column) * (slab.height - 1) * slab.width;
      float total = 0;
      for (int y = 0; y < slab.height; ++y) {
        total = combine(is_peak, total, from[padded(top + y * slab.width)]);
      }
      return total;
    });
  }

  // Reduces each row to `buffer[row]`. In each round, a thread combines eight neighbours, which is
  // three levels of the tree of pairs.
  FUSEDOPT_INLINE void reduce_rows(bool is_peak, int buffer, int rows, unsigned width) {
    while (width > 1) {
      const float* from = (*this)[buffer];
      const Divisor packs((width + kWidth - 1) / kWidth);
      fill(buffer, rows * packs.value, [&](unsigned pack) {
        const unsigned x = packs.rest(pack) * kWidth, first = packs.quotient(pack) * width + x;
        return across_pack(is_peak, each_lane([&](int i) {
                             return x + i < width ? from[padded(first + i)] : 0.0f;
                           }));
      });
      width = packs.value;
      if (width > 1) wait();
    }
  }

  FUSEDOPT_INLINE void reduce_all(bool is_peak, int buffer) {
    const float own = across_pack(is_peak, read((*this)[buffer], own_pack()));
    const float total = across_block(is_peak, own);
    if (threadIdx.x == 0) (*this)[buffer][0] = total;
  }

 private:
  static FUSEDOPT_INLINE int own_pack() { return int(threadIdx.x) * kWidth; }

  // Sets `buffer[i] = value_of(i)` for each i below `count`. `value_of` may read the buffer's old
  // values, so the new values go to the spare buffer, and then the two buffers swap places. The
  // block must `wait` before it reads the result.
  template <class Function>
  FUSEDOPT_INLINE void fill(int buffer, int count, Function value_of) {
    float* to = memory_ + spare_ * kPaddedSlab;
#pragma unroll 2
    for (int i = threadIdx.x; i < count; i += kThreads) to[padded(i)] = value_of(i);
    const int difference = int(places_ >> 4 * buffer & 15) ^ spare_;
    places_ ^= uint64_t(difference) << 4 * buffer, spare_ ^= difference;
  }

  float* memory_;
  // Four bits for each buffer say which part of `memory_` it occupies now. An array with a run-time
  // index would be moved from registers to local memory.
  uint64_t places_ = 0xFEDCBA9876543210;
  int spare_;
};

}  // namespace fusedopt
