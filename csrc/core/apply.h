// A generated stage, applied to one tensor or to one pack of its elements. The engines add only
// the loops around these, and the sums.
#pragma once

#include "core/storage.h"

namespace fusedopt {

template <class Stage>
FUSEDOPT_INLINE typename Stage::Coefficients& coefficients(const Frame& frame, int64_t row) {
  return static_cast<typename Stage::Coefficients*>(frame.coefficients)[row];
}

template <class Stage>
FUSEDOPT_INLINE void finish_tensor(const Frame& frame, int64_t row) {
  if (Stage::kAdvancesStep) frame.row(row).scalar(kStep) += 1;
  Stage::finish(Scalars{frame, frame.row(row)}, coefficients<Stage>(frame, row));
}

FUSEDOPT_INLINE void pass_verdict(const Evidence& evidence, double squares, double nonfinite) {
  const bool overflowed = evidence.found_inf != nullptr && *evidence.found_inf != 0;
  evidence.verdict->grad_norm = float(root(squares));
  evidence.verdict->skip = overflowed || (evidence.skip_nonfinite && nonfinite != 0);
}

// One chunk of a sweep. It copies what it needs from the table, which the compiler would
// otherwise read again after every store.
template <class Stage>
class Chunk {
 public:
  // The parameter, the gradient, then the rule's state.
  static constexpr int kSlots = 2 + Stage::kStates;
  // C++ has no empty arrays.
  static constexpr int kTerms = Stage::kSums > 0 ? Stage::kSums : 1;

  struct Fetched {
    Words slots[kSlots], master;
  };

  FUSEDOPT_INLINE Chunk(const Frame& frame, int64_t row_number, int64_t chunk) {
    const Row row = frame.row(row_number);
    first_ = (chunk - row[kFirstChunk]) * kChunk;
    size_ = row[kNumel] - first_ < kChunk ? int(row[kNumel] - first_) : kChunk;
    k_ = coefficients<Stage>(frame, row_number);
    noise_ = Noise::of(row);
    master_ = row.address(kMaster);
    FUSEDOPT_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) tensors_[slot] = row.address(kParam + slot);
  }

  FUSEDOPT_INLINE int size() const { return size_; }

#ifndef __CUDACC__
  // Asks the caches for element `offset` of each input. It may lie past the tensor's end.
  FUSEDOPT_INLINE void prefetch_inputs(Format format, int offset) const {
    const Span span{first_ + offset, 0};
    FUSEDOPT_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      if (reads(slot)) __builtin_prefetch(span.in(tensors_[slot], is_fp32(format, slot)));
    }
    if (reads(0) && format.master != Master::kNone) {
      __builtin_prefetch(span.in(master_, format.master == Master::kCopy));
    }
  }
#endif

  // Starts every load of `count` <= kWidth elements from `offset`, and waits for none.
  FUSEDOPT_INLINE Fetched fetch_inputs(Format format, int offset, int count) const {
    const Span span{first_ + offset, count};
    Fetched fetched = {};
    FUSEDOPT_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      if (reads(slot)) fetched.slots[slot] = fetch(tensors_[slot], span, is_fp32(format, slot));
    }
    if (reads(0) && format.master != Master::kNone) {
      fetched.master = fetch(master_, span, format.master == Master::kCopy);
    }
    return fetched;
  }

  // Updates those elements, and adds their terms to `totals`.
  FUSEDOPT_INLINE void update(Format format, int offset, int count, const Fetched& fetched,
                              Floats* totals) const {
    Floats x[kSlots] = {}, terms[kTerms];
    decode_inputs(format, fetched, x);
    Stage::sweep(k_, x, terms);
    save(format, {first_ + offset, count}, x);
    FUSEDOPT_UNROLL
    for (int i = 0; i < Stage::kSums; ++i) {
      totals[i] = totals[i] + select(lane_numbers() < uint32_t(count), terms[i], splat(0.0f));
    }
  }

 private:
  static FUSEDOPT_INLINE bool reads(int slot) { return Stage::kReads >> slot & 1; }
  static FUSEDOPT_INLINE bool writes(int slot) { return Stage::kWrites >> slot & 1; }
  static FUSEDOPT_INLINE Encoding encoding(Format format, int slot) {
    return slot == 0 ? format.param : slot == 1 ? format.grad : format.state;
  }
  static FUSEDOPT_INLINE bool is_fp32(Format format, int slot) {
    return encoding(format, slot) == Encoding::kFp32;
  }

  static FUSEDOPT_INLINE void decode_inputs(Format format, const Fetched& fetched, Floats* x) {
    FUSEDOPT_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      if (reads(slot)) x[slot] = decode(fetched.slots[slot], encoding(format, slot));
    }
    if (!reads(0)) return;
    if (format.master == Master::kCopy) {
      x[0] = master_unless_stale(x[0], as_floats(fetched.master), format.param);
    }
    if (format.master == Master::kSplit) x[0] = join(x[0], unpack16(fetched.master));
  }

  FUSEDOPT_INLINE void save(Format format, Span span, const Floats* x) const {
    FUSEDOPT_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      if (!writes(slot)) continue;
      const Master master = slot == 0 ? format.master : Master::kNone;
      if (master == Master::kCopy) store(master_, span, x[0], Encoding::kFp32, noise_, slot);
      if (master == Master::kSplit) {
        store_split(tensors_[0], master_, span, x[0]);
      } else {
        store(tensors_[slot], span, x[slot], encoding(format, slot), noise_, slot);
      }
    }
  }

  int64_t first_;
  int size_;
  typename Stage::Coefficients k_;
  Noise noise_;
  void* master_;
  void* tensors_[kSlots];
};

}  // namespace fusedopt
