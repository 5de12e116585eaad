// Applies a generated stage to one pack of a tensor: loads the slots, runs the rule, and stores the
// results. The CPU and CUDA engines add only the loops around this code, and the reductions.
#pragma once

#include "core/codes.h"
#include "core/stage.h"
#include "core/storage.h"

namespace fusedopt {

struct Chunk {
  int64_t first;
  int size;

  FUSEDOPT_INLINE Chunk(Row row, int64_t number)
      : first((number - row[kFirstChunk]) * kChunk), size(at_most(kChunk, row[kNumel] - first)) {}

  // Cuts the chunk into parts of `length` elements, and returns part `index`. A part that lies past
  // the chunk's end has a size of zero or less.
  FUSEDOPT_INLINE Chunk slice(int index, int length) const {
    Chunk part = *this;
    part.first += index * length, part.size = at_most(length, size - index * length);
    return part;
  }
};

// One tensor's addresses and coefficients. They are copied out of the table, because the compiler
// would otherwise read them again after every store.
//
// With `kEightBit`, every state that the rule allows in eight bits is stored as codes. A block of
// codes spans several packs, so each engine has a class `Blocks` that computes the blocks'
// exponents and stores them with the codes.
template <class Stage, bool kEightBit = false>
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
    for (int slot = 0; slot < kSlots; ++slot) {
      tensors_[slot] = row.address(kParam + slot);
      if (has_codes(slot)) exponents_[slot] = row.address(int(frame.width) - kSlots + slot);
      if (kEightBit && writes(slot)) dithers_[slot] = Dither(noise_, slot, is_divisor(slot));
    }
  }

  // Calls `visit(address, bytes)` for the part of each input that `span` covers.
  template <class Visit>
  FUSEDOPT_INLINE void for_each_input(Format format, Span span, Visit visit) const {
    const auto in = [&](void* tensor, bool four_bytes) FUSEDOPT_INLINE_LAMBDA {
      visit(span.in(tensor, four_bytes), span.count * (four_bytes ? 4 : 2));
    };
    FUSEDOPT_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      if (reads_codes(slot)) {
        visit(code(slot, span.first), span.count);
      } else if (reads(slot)) {
        in(tensors_[slot], is_fp32(format, slot));
      }
    }
    if (reads(0) && format.master != Master::kNone) in(master_, format.master == Master::kCopy);
  }

  // Issues the loads of all inputs. Nothing here uses a loaded value, so on a GPU all the loads are
  // in flight together.
  FUSEDOPT_INLINE Fetched fetch_inputs(Format format, Span span) const {
    Fetched fetched = {};
    FUSEDOPT_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      if (reads_codes(slot)) {
        fetched.slots[slot] = load8(code(slot, span.first), span.count);
      } else if (reads(slot)) {
        fetched.slots[slot] = fetch(tensors_[slot], span, is_fp32(format, slot));
      }
    }
    if (reads(0) && format.master != Master::kNone) {
      fetched.master = fetch(master_, span, format.master == Master::kCopy);
    }
    return fetched;
  }

  // Decodes the `fetched` elements of `span`, runs the stage on them, and stores the results. Fills
  // `terms` with the values to be summed, which are zero in the lanes past the span's end.
  FUSEDOPT_INLINE void update(Format format, Span span, const Fetched& fetched, const Floats* lines,
                              Floats* terms) const {
    Floats x[kSlots] = {};
    decode_inputs(format, fetched, x);
    compute(span.count, x, lines, terms);
    save(format, span, x);
  }

  // Like the `update` above, for a tensor that may have 8-bit state. `blocks` supplies the base for
  // decoding each block, and takes the new values to encode and store.
  template <class Blocks>
  FUSEDOPT_INLINE void update(Format format, Span span, const Fetched& fetched, const Floats* lines,
                              Floats* terms, Blocks& blocks) const {
    Floats x[kSlots] = {};
    decode_inputs(format, fetched, x);
    FUSEDOPT_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      if (!reads_codes(slot)) continue;
      x[slot] = codec(slot).decode(unpack8(fetched.slots[slot]), blocks.base(slot, span));
    }
    compute(span.count, x, lines, terms);
    save(format, span, x);
    FUSEDOPT_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      if (!writes_codes(slot)) continue;
      // The lanes past the span's end hold meaningless results, which must not raise the block's
      // exponent.
      if (span.count < kWidth) x[slot] = within(span.count, x[slot]);
      blocks.put(*this, slot, span, x[slot]);
    }
  }

  // Runs the stage on the packs in `x`, without loading or storing. Only the first `count` lanes
  // are valid, so the terms of the other lanes are set to zero.
  FUSEDOPT_INLINE void compute(int count, Floats* x, const Floats* lines, Floats* terms) const {
    Stage::sweep(k_, x, lines, terms);
    FUSEDOPT_UNROLL
    for (int i = 0; i < Stage::kTerms; ++i) terms[i] = within(count, terms[i]);
  }

  // Each engine's `Blocks` calls the functions below. `element` counts from the start of the
  // tensor.

  static FUSEDOPT_INLINE bool reads_codes(int slot) { return has_codes(slot) && reads(slot); }
  static FUSEDOPT_INLINE bool writes_codes(int slot) { return has_codes(slot) && writes(slot); }
  static FUSEDOPT_INLINE Codec codec(int slot) {
    if (Stage::kHoldsSigned >> slot & 1) return Codec(Encoding::kSigned);
    return Codec(Stage::kHoldsSquares >> slot & 1 ? Encoding::kSquares : Encoding::kMagnitudes);
  }
  FUSEDOPT_INLINE uint8_t* code(int slot, int64_t element) const {
    return static_cast<uint8_t*>(tensors_[slot]) + element;
  }
  FUSEDOPT_INLINE uint8_t* exponent(int slot, int64_t element) const {
    return static_cast<uint8_t*>(exponents_[slot]) + uint64_t(element) / kBlock;
  }

  // Encodes `kCount` consecutive packs of one block.
  template <int kCount>
  FUSEDOPT_INLINE void encode(int slot, int64_t element, const Floats* values, uint32_t base,
                              Words* codes) const {
    const Dither dither = dithers_[slot];
    const uint32_t index = Dither::index(noise_, element);
    Words noise = is_divisor(slot) ? splat(dither.for_block(index)) : dither.for_elements(index);
    FUSEDOPT_UNROLL
    for (int i = 0; i < kCount; ++i) {
      codes[i] = codec(slot).encode(values[i], base, noise);
      if (!is_divisor(slot)) noise = dither.for_next_pack(noise);
    }
    // The codes of a NaN would depend on its bits, which differ between devices.
    if (base != kNanBase) return;
    FUSEDOPT_UNROLL
    for (int i = 0; i < kCount; ++i) codes[i] = splat(0u);
  }

 private:
  static FUSEDOPT_INLINE Floats within(int count, Floats x) {
    return select(lane_numbers() < uint32_t(count), x, splat(0.0f));
  }
  static FUSEDOPT_INLINE bool has_codes(int slot) {
    return kEightBit && kNarrowable<Stage> >> slot & 1;
  }
  static FUSEDOPT_INLINE bool is_divisor(int slot) {
    return has_codes(slot) && !(Stage::kHoldsSigned >> slot & 1);
  }
  static FUSEDOPT_INLINE bool reads(int slot) { return Stage::kReads >> slot & 1; }
  static FUSEDOPT_INLINE bool writes(int slot) { return Stage::kWrites >> slot & 1; }
  static FUSEDOPT_INLINE Encoding encoding(Format format, int slot) {
    if (slot < 2) return slot == 0 ? format.param : format.grad;
    if (Stage::kBf16Scratch >> slot & 1) return Encoding::kBf16;
    if (kEightBit || Stage::kWeightCopies >> slot & 1) return Encoding::kFp32;
    // State without codes is either fp32 or stochastic bf16. Naming those two here, instead of
    // returning `format.state`, lets the compiler drop the code for all other encodings.
    return format.state == Encoding::kBf16Stochastic ? Encoding::kBf16Stochastic : Encoding::kFp32;
  }
  static FUSEDOPT_INLINE bool is_fp32(Format format, int slot) {
    return encoding(format, slot) == Encoding::kFp32;
  }

  static FUSEDOPT_INLINE void decode_inputs(Format format, const Fetched& fetched, Floats* x) {
    FUSEDOPT_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      if (!reads(slot) || has_codes(slot)) continue;
      x[slot] = decode(fetched.slots[slot], encoding(format, slot));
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
    const Words identities = draws && !kEightBit ? noise_.identify(span) : splat(0u);
    FUSEDOPT_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      if (!writes(slot) || has_codes(slot)) continue;
      const Master master = slot == 0 ? format.master : Master::kNone;
      if (master == Master::kCopy) store(master_, span, x[0], Encoding::kFp32);
      if (master == Master::kSplit) {
        store_split(tensors_[0], master_, span, x[0]);
      } else if (encoding(format, slot) == kStochastic) {
        const Words bias =
            kEightBit ? dithers_[slot].for_elements(Dither::index(noise_, span.first)) >> 16u
                      : noise_.draw(slot, identities);
        store16(span.in(tensors_[slot], false), span.count, round_to_bf16(x[slot], bias));
      } else {
        store(tensors_[slot], span, x[slot], encoding(format, slot));
      }
    }
  }

  typename Stage::Coefficients k_;
  Noise noise_;
  void* master_;
  void* tensors_[kSlots];
  void* exponents_[kSlots];
  Dither dithers_[kSlots];
};

}  // namespace fusedopt
