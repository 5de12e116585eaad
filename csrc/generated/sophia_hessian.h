// Generated from fusedopt.optim.sophia.SophiaHessianRule by `make generate`. Do not edit.
#pragma once

#include "core/stage.h"

namespace fusedopt {

struct SophiaHessianStage0 : StageDefaults {
  static constexpr const char* kId = "sophia_hessian_0_097e0c65fa7d";
  static constexpr unsigned kReads = 0b1010;  // grad, hessian
  static constexpr unsigned kWrites = 0b1000;  // hessian
  static constexpr unsigned kHoldsSquares = 0b1000;  // hessian
  static constexpr int kSlots = 4;

  struct Coefficients {
    float grad_factor;
    float beta2;
    float square_gain;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double max_grad_norm = tensor.option(1);
    const double grad_norm = tensor.grad_norm();
    const double padded_norm = grad_norm + 1e-06;
    const double clip = select(max_grad_norm != 0.0, select(padded_norm <= max_grad_norm, 1.0, max_grad_norm / padded_norm), 1.0);
    const double tensor_grad_norm = tensor.tensor_grad_norm();
    const double max_tensor_grad_norm = tensor.option(3);
    const double padded_norm_2 = tensor_grad_norm + 1e-06;
    const double own_clip = select(padded_norm_2 <= max_tensor_grad_norm, 1.0, max_tensor_grad_norm / padded_norm_2);
    const double clip_2 = select(max_tensor_grad_norm != 0.0, select((own_clip < clip) || (own_clip != own_clip), own_clip, clip), clip);
    const double maximize = tensor.option(2);
    const double grad_scale = tensor.option(0);
    const double grad_factor = select(maximize != 0.0, clip_2 * -1.0, clip_2) / grad_scale;
    const double beta2 = tensor.option(4);
    const double square_gain = 1.0 - beta2;
    k.grad_factor = float(grad_factor);
    k.beta2 = float(beta2);
    k.square_gain = float(square_gain);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats hessian = x[3];
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats new_hessian = k.beta2 * hessian + k.square_gain * scaled_grad * scaled_grad;
    x[3] = new_hessian;
  }
};

}  // namespace fusedopt
