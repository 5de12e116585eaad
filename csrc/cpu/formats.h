// The common formats get loops of their own, with every choice of format compiled away.
// Each such loop lengthens the build, so the partial pack at an edge always takes the general code.
#pragma once

#include "core/stage.h"

namespace fusedopt {

constexpr Format kAllFp32{};
constexpr Format kBf16WithMaster{Encoding::kBf16, Encoding::kBf16, Encoding::kFp32, Master::kCopy};
constexpr Format kAllStochastic{Encoding::kBf16Stochastic, Encoding::kBf16,
                                Encoding::kBf16Stochastic};
// These three have 8-bit state.
constexpr Format kFp32Over8{Encoding::kFp32, Encoding::kFp32, Encoding::kEightBit};
constexpr Format kMasterOver8{Encoding::kBf16, Encoding::kBf16, Encoding::kEightBit, Master::kCopy};
constexpr Format kStochasticOver8{Encoding::kBf16Stochastic, Encoding::kBf16, Encoding::kEightBit};

// Hardly any x86 CPU lacks AVX2, so its portable engine makes do with the general loops.
#if defined(__x86_64__) && !defined(__AVX2__)
template <class Stage>
constexpr bool kHasOwnLoops = false;
#else
template <class Stage>
constexpr bool kHasOwnLoops = !Stage::kIsRare;
#endif

FUSEDOPT_INLINE bool operator==(Format a, Format b) {
  return a.param == b.param && a.grad == b.grad && a.state == b.state && a.master == b.master;
}

// The format of the slots that the stage walks. The values of lines are always fp32.
template <class Stage>
FUSEDOPT_INLINE Format format_of(const Frame& frame) {
  return Stage::kWalk == Walk::kLines ? kAllFp32 : frame.format;
}

// Calls `visit(format)`, which must be inlined so that it sees a common format as a constant.
template <class Stage, bool kEightBit = false, class Visit>
FUSEDOPT_INLINE void specialised(Format format, Visit visit) {
  if constexpr (!kHasOwnLoops<Stage>) {
    // Such a stage has only the general loop below.
  } else if constexpr (!kEightBit) {
    if (Stage::kWalk == Walk::kLines || format == kAllFp32) return visit(kAllFp32);
    if (format == kBf16WithMaster) return visit(kBf16WithMaster);
    // Only a stage that stores draws random bits, so other stages would gain little from this loop.
    if constexpr (Stage::kWalk == Walk::kElements && Stage::kWrites != 0) {
      if (format == kAllStochastic) return visit(kAllStochastic);
    }
  } else if constexpr (Stage::kWalk == Walk::kElements) {
    if (format == kFp32Over8) return visit(kFp32Over8);
    if (format == kMasterOver8) return visit(kMasterOver8);
    if (format == kStochasticOver8) return visit(kStochasticOver8);
  }
  visit(format);
}

}  // namespace fusedopt
