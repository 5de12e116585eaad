// Generated from fusedopt.lang.gradients.Scale by `make generate`. Do not edit.
#pragma once

#include "core/stage.h"

namespace fusedopt {

struct ScaleStage0 : StageDefaults {
  static constexpr const char* kId = "scale_0_6173190dcd02";
  static constexpr unsigned kReads = 0b10;  // grad
  static constexpr unsigned kWrites = 0b1;  // param
  static constexpr int kSlots = 2;
  static constexpr int kSums = 1;
  static constexpr int kTerms = 1;

  struct Coefficients {
    float factor;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double factor = tensor.option(4);
    k.factor = float(factor);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * float(1.0);
    const Floats new_param = scaled_grad * k.factor;
    x[0] = new_param;
    terms[0] = scaled_grad - scaled_grad;
  }
};

}  // namespace fusedopt
