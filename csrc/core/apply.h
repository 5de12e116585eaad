// Applies a generated stage to one pack of a tensor: loads the slots, runs the rule, and stores the
// results. The CPU and CUDA engines add only the loops around this code, and the reductions.
#pragma once

#include "core/codes.h"
#include "core/stage.h"
#include "core/storage.h"

namespace fusedopt {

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
    Loaded slots[kSlots], master;
  };

  FUSEDOPT_INLINE Tensor(const KernelArgs& args, int64_t row_number)
      : k_(coefficients<Stage>(args, row_number)), noise_(args.row(row_number)) {
    const Row row = args.row(row_number);
    master_ = row.address(kMaster);
    FUSEDOPT_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      tensors_[slot] = row.address(kParam + slot);
      if (has_codes(slot)) exponents_[slot] = row.address(int(args.width) - kSlots + slot);
      if (kEightBit && writes(slot)) dithers_[slot] = Dither(noise_, slot, is_divisor(slot));
    }
  }

  // Whether every whole pack of this tensor may be a regular `Span`.
  FUSEDOPT_INLINE bool is_regular(Format format) const {
    uintptr_t bits = format.master == Master::kNone ? 0 : reinterpret_cast<uintptr_t>(master_);
    FUSEDOPT_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      if (reads(slot) || writes(slot)) bits |= reinterpret_cast<uintptr_t>(tensors_[slot]);
    }
    return bits % 16 == 0 && !has_gaps();
  }

  FUSEDOPT_INLINE bool has_gaps() const { return noise_.has_gaps(); }

  // Calls `visit(address, bytes)` for the part of each input that `span` covers.
  template <class Visit>
  FUSEDOPT_INLINE void for_each_input(Format format, Span span, Visit visit) const {
    const auto in = [&](void* tensor, bool four_bytes) FUSEDOPT_INLINE_LAMBDA {
      visit(span.in(tensor, four_bytes), span.count * (four_bytes ? 4 : 2));
    };
    FUSEDOPT_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      if (reads_codes(slot)) {
        visit(code(slot, span), span.count);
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
        fetched.slots[slot] = Loaded{load8(code(slot, span), span.count)};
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
                              Floats* terms, const Blocks& blocks) const {
    Floats x[kSlots] = {};
    evaluate(format, span, fetched, lines, terms, blocks, x);
    save(format, span, x);
  }

  // The first half of that `update`. It leaves the new values in `x`, for `save`.
  template <class Blocks>
  FUSEDOPT_INLINE void evaluate(Format format, Span span, const Fetched& fetched,
                                const Floats* lines, Floats* terms, const Blocks& blocks,
                                Floats* x) const {
    decode_inputs(format, fetched, x);
    FUSEDOPT_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      if (!reads_codes(slot)) continue;
      x[slot] = codec(slot).decode(unpack8(fetched.slots[slot]), blocks.base(slot, span));
    }
    compute(span.count, x, lines, terms);
    FUSEDOPT_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      if (!writes_codes(slot)) continue;
      // The lanes past the span's end hold meaningless results, which must not raise the block's
      // exponent.
      if (span.count < kWidth) x[slot] = within(span.count, x[slot]);
      blocks.put(*this, slot, span, x[slot]);
    }
  }

  // Rounds and stores the new value of each slot, unless it is stored as codes.
  FUSEDOPT_INLINE void save(Format format, Span span, const Floats* x) const {
    const Words hashes = rounds_at_random(format) && !kEightBit ? noise_.hash(span) : splat(0u);
    FUSEDOPT_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      if (!saves(slot)) continue;
      const Master master = slot == 0 ? format.master : Master::kNone;
      if (master == Master::kCopy) store(master_, span, x[0], Encoding::kFp32);
      if (master == Master::kSplit) {
        store_split(tensors_[0], master_, span, x[0]);
      } else if (const Encoding to = encoding(format, slot); is_stochastic(to)) {
        const Words noise =
            kEightBit ? dither_of_pack(slot, span) >> 16u : Noise::draw(slot, hashes);
        store16(span.in(tensors_[slot], false), span.count, round_at_random(x[slot], noise, to));
      } else {
        store(tensors_[slot], span, x[slot], to);
      }
    }
  }

  static FUSEDOPT_INLINE bool saves(int slot) { return writes(slot) && !has_codes(slot); }

  // Runs the stage on the packs in `x`, without loading or storing. Only the first `count` lanes
  // are valid, so the terms of the other lanes are set to zero.
  FUSEDOPT_INLINE void compute(int count, Floats* x, const Floats* lines, Floats* terms) const {
    Stage::elementwise(k_, x, lines, terms);
    FUSEDOPT_UNROLL
    for (int i = 0; i < Stage::kTerms; ++i) terms[i] = within(count, terms[i]);
  }

  // Each engine's `Blocks` calls the functions below.

  static FUSEDOPT_INLINE bool reads_codes(int slot) { return has_codes(slot) && reads(slot); }
  static FUSEDOPT_INLINE bool writes_codes(int slot) { return has_codes(slot) && writes(slot); }
  static FUSEDOPT_INLINE Codec codec(int slot) {
    if (Stage::kHoldsSigned >> slot & 1) return Codec(Encoding::kSigned);
    return Codec(Stage::kHoldsSquares >> slot & 1 ? Encoding::kSquares : Encoding::kMagnitudes);
  }
  FUSEDOPT_INLINE uint8_t* code(int slot, Span span) const {
    return static_cast<uint8_t*>(span.at(tensors_[slot], 1));
  }
  // `element` counts from the start of the tensor, and `block` elements share each exponent.
  FUSEDOPT_INLINE uint8_t* exponent(int slot, int64_t element, unsigned block = kBlock) const {
    return static_cast<uint8_t*>(exponents_[slot]) + uint64_t(element) / block;
  }

  FUSEDOPT_INLINE uint32_t index(Span span) const { return Dither::index(noise_, span); }

  // Returns the random bits of the element at `index`, which is one word or a pack of them.
  template <class T>
  FUSEDOPT_INLINE T dither(int slot, T index) const {
    return is_divisor(slot) ? dithers_[slot].for_block(index) : dithers_[slot].for_element(index);
  }

  // Returns the random bits of each element of `span`.
  FUSEDOPT_INLINE Words dither_of_pack(int slot, Span span) const {
    const auto from = [&](int lane) FUSEDOPT_INLINE_LAMBDA {
      const uint32_t bits = dither(slot, index({span.first + lane, 1, span.is_regular}));
      return is_divisor(slot) ? splat(bits) : dithers_[slot].for_pack(bits, -lane);
    };
    // The widest pack holds two short blocks, and a gap in the numbering may lie between them.
    static_assert(kWidth <= 2 * kShortBlock);
    if (kWidth <= kShortBlock || span.is_regular || !has_gaps()) return from(0);
    return select(lane_numbers() < uint32_t(kShortBlock), from(0), from(kShortBlock));
  }

  // Encodes one pack. `bits` is the `dither` of the element of its block that lies `distance`
  // elements before it.
  FUSEDOPT_INLINE Words encode(int slot, Floats values, uint32_t base, uint32_t bits,
                               uint32_t distance = 0) const {
    const Words noise = is_divisor(slot) ? splat(bits) : dithers_[slot].for_pack(bits, distance);
    return codec(slot).encode(values, base, noise);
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
    if (kEightBit || Stage::kAlwaysFp32 >> slot & 1) return Encoding::kFp32;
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
      x[0] = master_unless_stale(x[0], as_floats(unpack32(fetched.master)), format.param);
    }
    if (format.master == Master::kSplit) x[0] = join(x[0], unpack16(fetched.master));
  }

  typename Stage::Coefficients k_;
  Noise noise_;
  void* master_;
  void* tensors_[kSlots];
  void* exponents_[kSlots];
  Dither dithers_[kSlots];
};

}  // namespace fusedopt
