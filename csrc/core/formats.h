// A library is compiled for a list of storage formats. Each is one of the two types below.
#pragma once

#include "core/stage.h"

namespace fusedopt {

// One format, for which every choice of encoding is compiled away.
template <Encoding kParam, Encoding kGrad, Encoding kState, Master kMaster>
struct FixedFormat {
  static constexpr bool kIsFixed = true, kEightBit = kState == Encoding::kEightBit;
  // 16-bit weights and gradients, 8-bit state and no master.
  static constexpr bool kIsSmallest = kEightBit && kMaster == Master::kNone &&
                                      kParam != Encoding::kFp32 && kGrad != Encoding::kFp32;
  static FUSEDOPT_INLINE Format of(const KernelArgs&) { return {kParam, kGrad, kState, kMaster}; }
};

// All formats with 8-bit state, or all without. The kernel reads the format from its argument.
template <bool kHasCodes>
struct AnyFormat {
  static constexpr bool kIsFixed = false, kEightBit = kHasCodes, kIsSmallest = false;
  static FUSEDOPT_INLINE Format of(const KernelArgs& args) { return args.format; }
};

// The format of the slots that a stage walks. The values of lines are always fp32.
template <class Stage, class Storage>
FUSEDOPT_INLINE Format format_of(const KernelArgs& args) {
  return Stage::kWalk == Walk::kLines ? Format{} : Storage::of(args);
}

// Whether a stage takes the path for 8-bit state. It does if it reads or writes such state. It also
// does if it only stores the weight, because with 8-bit state the weight's stochastic rounding
// takes its random bits from `Dither` instead of `Noise`.
template <class Stage, class Storage>
constexpr bool kTakesCodes =
    Storage::kEightBit && kNarrowable<Stage> != 0 &&
    ((Stage::kReads & kNarrowable<Stage>) | (Stage::kWrites & (kNarrowable<Stage> | 1))) != 0;

}  // namespace fusedopt
