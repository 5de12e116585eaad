// Generated from fusedopt.lang.gradients.GradStatistics by `make generate`. Do not edit.
#pragma once

#include "core/stage.h"

namespace fusedopt {

struct GradStatisticsStage0 : StageDefaults {
  static constexpr const char* kId = "grad_statistics_0_4b4885d89d66";
  static constexpr unsigned kReads = 0b10;  // grad
  static constexpr int kSlots = 2;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 2;

  struct Coefficients {
    float grad_factor;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double grad_scale = tensor.option(0);
    const double grad_factor = 1.0 / grad_scale;
    k.grad_factor = float(grad_factor);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    terms[0] = scaled_grad * scaled_grad;
    terms[1] = scaled_grad - scaled_grad;
  }
};

struct GradStatisticsZerosStage0 : StageDefaults {
  static constexpr const char* kId = "grad_statistics_zeros_0_efb60010ab6e";
  static constexpr unsigned kReads = 0b10;  // grad
  static constexpr int kSlots = 2;
  static constexpr int kSums = 3;
  static constexpr int kTerms = 3;

  struct Coefficients {
    float grad_factor;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double grad_scale = tensor.option(0);
    const double grad_factor = 1.0 / grad_scale;
    k.grad_factor = float(grad_factor);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    terms[0] = scaled_grad * scaled_grad;
    terms[1] = scaled_grad - scaled_grad;
    terms[2] = select(scaled_grad == float(0.0), splat(float(1.0)), splat(float(0.0)));
  }
};

}  // namespace fusedopt
