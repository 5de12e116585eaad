// Generated from fusedopt.lang.survey.Survey by `make generate`. Do not edit.
#pragma once

#include "core/primitives.h"

namespace fusedopt {

struct SurveyStage0 {
  static constexpr const char* kId = "survey_0_e37a7a108d06";
  static constexpr bool kAdvancesStep = false;
  static constexpr int kStates = 0;
  static constexpr int kSums = 2;
  static constexpr unsigned kReads = 0b10;  // grad
  static constexpr unsigned kWrites = 0b0;  // nothing

  struct Coefficients {
    float grad_factor;
  };

  static FUSEDOPT_INLINE void finish(const Scalars& tensor, Coefficients& k) {
    const double grad_scale = tensor.option(0);
    const double grad_factor = 1.0 / grad_scale;
    k.grad_factor = float(grad_factor);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, Floats* terms) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    terms[0] = scaled_grad * scaled_grad;
    terms[1] = scaled_grad - scaled_grad;
  }
};

}  // namespace fusedopt
