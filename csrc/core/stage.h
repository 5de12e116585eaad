// What a generated stage tells the engines. It overrides some of these constants, and adds
//
//   Coefficients                     the values that `per_tensor` hands to `elementwise`
//   per_tensor(tensor, k)            runs once for each tensor, in float64
//   elementwise(k, x, lines, terms)  updates a pack of each slot, and gives a pack of each term
#pragma once

#include "core/primitives.h"

namespace fusedopt {

enum class Walk {
  kElements,  // in chunks
  kLines,     // the same, over the fp32 values that belong to rows, columns or an axis
  kTiles,     // the elements in tiles, because they meet lines
};

struct StageDefaults {
  static constexpr Walk kWalk = Walk::kElements;
  static constexpr bool kAdvancesStep = false;

  // These masks have a bit for each slot. In a stage over elements, slot 0 is the parameter, slot 1
  // is the gradient, and the state follows.
  static constexpr unsigned kReads = 0, kWrites = 0;
  static constexpr int kSlots = 0;
  // The state that stays in fp32 under every `state_dtype`.
  static constexpr unsigned kAlwaysFp32 = 0;
  // The scratch memory in which torch transforms a value between two sweeps. It is always bf16.
  static constexpr unsigned kBf16Scratch = 0;
  // The state that may be stored in eight bits, with one mask for each 8-bit encoding.
  static constexpr unsigned kHoldsSigned = 0, kHoldsSquares = 0, kHoldsMagnitudes = 0;

  // The columns at which the rule's per-tensor state and its lengths start in the table of
  // elements, counted from kState.
  static constexpr int kFirstScalar = 0, kFirstLength = 0;

  // The first kSums terms are reduced over the tensor, and the others over lines.
  static constexpr int kTerms = 0, kSums = 0;
  static constexpr unsigned kPeaks = 0;

  // A tile's operands are its line inputs, followed by its terms over lines. kRowOperands has a bit
  // set for each operand that has a value for each row; the others have one for each column.
  static constexpr int kLineInputs = 0, kFirstOperand = 0;
  static constexpr unsigned kRowOperands = 0;
};

template <class Stage>
constexpr unsigned kNarrowable =
    Stage::kHoldsSigned | Stage::kHoldsSquares | Stage::kHoldsMagnitudes;

// C++ has no empty arrays.
template <int kCount>
using Packs = Floats[kCount > 0 ? kCount : 1];

// Combines two parts of a sum or of a peak. The result is NaN if either part is, and a part of zero
// changes nothing, so zeros can serve as padding.
template <class T>
FUSEDOPT_INLINE T combine(bool is_peak, T a, T b) {
  return is_peak ? select((b < a) | (a != a), a, b) : a + b;
}

// A peak's terms are magnitudes. As integers they keep their order, and a NaN is the largest.
FUSEDOPT_INLINE Floats combine(bool is_peak, Floats a, Floats b) {
  return is_peak ? as_floats(larger(as_words(a), as_words(b))) : a + b;
}

// Calls `visit(values[i * stride])` for i = start, start + step and so on, while i < end. Values
// are loaded in groups of kLoadsAtOnce, so that a GPU thread need not wait for one load before it
// starts the next. The last group is padded, so `visit` may also get some zeros.
template <class T, class Visit>
FUSEDOPT_INLINE void for_each_loaded(const T* values, int64_t stride, int64_t start, int step,
                                     int64_t end, Visit visit) {
  const T* next = values + start * stride;
  for (int64_t left = (end - start + step - 1) / step; left > 0; left -= kLoadsAtOnce) {
    const int count = at_most(kLoadsAtOnce, left);
    T loaded[kLoadsAtOnce];
    FUSEDOPT_UNROLL
    for (int i = 0; i < kLoadsAtOnce; ++i, next += step * stride)
      loaded[i] = i < count ? *next : T(0);
    FUSEDOPT_UNROLL
    for (const T value : loaded) visit(value);
  }
}

template <class Stage>
FUSEDOPT_INLINE bool is_peak(int term) {
  return Stage::kPeaks >> term & 1;
}

template <class Stage>
FUSEDOPT_INLINE typename Stage::Coefficients& coefficients(const KernelArgs& args, int64_t row) {
  return static_cast<typename Stage::Coefficients*>(args.coefficients)[row];
}

template <class Stage>
FUSEDOPT_INLINE void run_per_tensor(const KernelArgs& args, int64_t row) {
  if (Stage::kAdvancesStep) args.row(row).scalar(kStep) += 1;
  Stage::per_tensor(Scalars{args, args.row(row)}, coefficients<Stage>(args, row));
}

}  // namespace fusedopt
