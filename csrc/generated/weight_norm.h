// Generated from fusedopt.lang.gradients.WeightNorm by `make generate`. Do not edit.
#pragma once

#include "core/stage.h"

namespace fusedopt {

struct WeightNormStage0 : StageDefaults {
  static constexpr const char* kId = "weight_norm_0_0a944cb95b55";
  static constexpr unsigned kReads = 0b1;  // param
  static constexpr int kSlots = 2;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 2;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats* terms) {
    const Floats param = x[0];
    terms[0] = param * param;
    terms[1] = splat(float(0.0));
  }
};

}  // namespace fusedopt
