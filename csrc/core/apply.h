// A generated stage, applied to one pack of a tensor. The engines add only the loops around this,
// and the reductions.
#pragma once

#include "core/stage.h"
#include "core/storage.h"

namespace fusedopt {

struct Chunk {
  int64_t first;
  int size;

  FUSEDOPT_INLINE Chunk(Row row, int64_t number)
      : first((number - row[kFirstChunk]) * kChunk), size(at_most(kChunk, row[kNumel] - first)) {}

  // Part `index` of the chunk, if each part has `length`. Past the end, its size is not positive.
  FUSEDOPT_INLINE Chunk slice(int index, int length) const {
    Chunk part = *this;
    part.first += index * length, part.size = at_most(length, size - index * length);
    return part;
  }
};

// One tensor's addresses and coefficients. They are copied out of the table, because the compiler
// would otherwise read them again after every store.
template <class Stage>
class Tensor {
 public:
  static constexpr int kSlots = Stage::kSlots;

  struct Fetched {
    Words slots[kSlots], master;
  };

  FUSEDOPT_INLINE Tensor(const Frame& frame, int64_t row_number)
      : k_(coefficients<Stage>(frame, row_number)), noise_(frame.row(row_number)) {
    const Row row = frame.row(row_number);
    master_ = row.address(kMaster);
    FUSEDOPT_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) tensors_[slot] = row.address(kParam + slot);
  }

  // Calls `visit(address, bytes)` for the part of each input that `span` covers.
  template <class Visit>
  FUSEDOPT_INLINE void for_each_input(Format format, Span span, Visit visit) const {
    const auto in = [&](void* tensor, bool four_bytes) FUSEDOPT_INLINE_LAMBDA {
      visit(span.in(tensor, four_bytes), span.count * (four_bytes ? 4 : 2));
    };
    FUSEDOPT_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      if (reads(slot)) in(tensors_[slot], is_fp32(format, slot));
    }
    if (reads(0) && format.master != Master::kNone) in(master_, format.master == Master::kCopy);
  }

  // Starts every load, and waits for none.
  FUSEDOPT_INLINE Fetched fetch_inputs(Format format, Span span) const {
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

  // Updates those elements and gives their terms, which are zero past the span.
  FUSEDOPT_INLINE void update(Format format, Span span, const Fetched& fetched, const Floats* lines,
                              Floats* terms) const {
    Floats x[kSlots] = {};
    decode_inputs(format, fetched, x);
    compute(span.count, x, lines, terms);
    save(format, span, x);
  }

  // The same for `count` values of each slot that are in registers, and stay there.
  FUSEDOPT_INLINE void compute(int count, Floats* x, const Floats* lines, Floats* terms) const {
    Stage::sweep(k_, x, lines, terms);
    FUSEDOPT_UNROLL
    for (int i = 0; i < Stage::kTerms; ++i) {
      terms[i] = select(lane_numbers() < uint32_t(count), terms[i], splat(0.0f));
    }
  }

 private:
  static FUSEDOPT_INLINE bool reads(int slot) { return Stage::kReads >> slot & 1; }
  static FUSEDOPT_INLINE bool writes(int slot) { return Stage::kWrites >> slot & 1; }
  static FUSEDOPT_INLINE Encoding encoding(Format format, int slot) {
    if (slot < 2) return slot == 0 ? format.param : format.grad;
    if (Stage::kWeightCopies >> slot & 1) return Encoding::kFp32;
    // State has only two encodings. Spelling them out lets the compiler drop the code for others.
    return format.state == Encoding::kFp32 ? Encoding::kFp32 : Encoding::kBf16Stochastic;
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
    constexpr Encoding kStochastic = Encoding::kBf16Stochastic;
    const bool draws = format.param == kStochastic || format.state == kStochastic;
    const Words identities = draws ? noise_.identify(span) : splat(0u);
    FUSEDOPT_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      if (!writes(slot)) continue;
      const Master master = slot == 0 ? format.master : Master::kNone;
      if (master == Master::kCopy) store(master_, span, x[0], Encoding::kFp32);
      if (master == Master::kSplit) {
        store_split(tensors_[0], master_, span, x[0]);
      } else if (encoding(format, slot) == kStochastic) {
        const Words halves = round_to_bf16(x[slot], noise_.draw(slot, identities));
        store16(span.in(tensors_[slot], false), span.count, halves);
      } else {
        store(tensors_[slot], span, x[slot], encoding(format, slot));
      }
    }
  }

  typename Stage::Coefficients k_;
  Noise noise_;
  void* master_;
  void* tensors_[kSlots];
};

}  // namespace fusedopt
