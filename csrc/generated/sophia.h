// Generated from fusedopt.optim.sophia.SophiaRule by `make generate`. Do not edit.
#pragma once

#include "core/stage.h"

namespace fusedopt {

struct SophiaStage0 : StageDefaults {
  static constexpr const char* kId = "sophia_0_b4ff4da73a31";
  static constexpr unsigned kReads = 0b1111;  // param, grad, exp_avg, hessian
  static constexpr unsigned kWrites = 0b101;  // param, exp_avg
  static constexpr unsigned kHoldsSquares = 0b1000;  // hessian
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 4;

  struct Coefficients {
    float grad_factor;
    float beta1;
    float gain;
    float curvature_gain;
    float shrink;
    float lr;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double lr = tensor.option(4);
    const double weight_decay = tensor.option(5);
    const double shrink = 1.0 - lr * weight_decay;
    const double rho = tensor.option(6);
    const double bs = tensor.option(7);
    const double curvature_gain = rho * bs;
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
    const double beta1 = tensor.option(8);
    const double gain = 1.0 - beta1;
    k.grad_factor = float(grad_factor);
    k.beta1 = float(beta1);
    k.gain = float(gain);
    k.curvature_gain = float(curvature_gain);
    k.shrink = float(shrink);
    k.lr = float(lr);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats exp_avg = x[2];
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats new_exp_avg = k.beta1 * exp_avg + k.gain * scaled_grad;
    const Floats hessian = x[3];
    const Floats ratio = new_exp_avg / (k.curvature_gain * hessian + float(1e-15));
    const Floats param = x[0];
    const Floats shared = select((float(-1.0) < ratio) || (ratio != ratio), ratio, splat(float(-1.0)));
    const Floats new_param = k.shrink * param - k.lr * select((shared < float(1.0)) || (shared != shared), shared, splat(float(1.0)));
    x[0] = new_param;
    x[2] = new_exp_avg;
  }
};

struct SophiaWithNormsStage0 : StageDefaults {
  static constexpr const char* kId = "sophia_with_norms_0_6a80cf568a0d";
  static constexpr unsigned kReads = 0b1111;  // param, grad, exp_avg, hessian
  static constexpr unsigned kWrites = 0b101;  // param, exp_avg
  static constexpr unsigned kHoldsSquares = 0b1000;  // hessian
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 4;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
    float grad_factor;
    float beta1;
    float gain;
    float curvature_gain;
    float shrink;
    float lr;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double lr = tensor.option(4);
    const double weight_decay = tensor.option(5);
    const double shrink = 1.0 - lr * weight_decay;
    const double rho = tensor.option(6);
    const double bs = tensor.option(7);
    const double curvature_gain = rho * bs;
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
    const double beta1 = tensor.option(8);
    const double gain = 1.0 - beta1;
    k.grad_factor = float(grad_factor);
    k.beta1 = float(beta1);
    k.gain = float(gain);
    k.curvature_gain = float(curvature_gain);
    k.shrink = float(shrink);
    k.lr = float(lr);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats exp_avg = x[2];
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats new_exp_avg = k.beta1 * exp_avg + k.gain * scaled_grad;
    const Floats hessian = x[3];
    const Floats ratio = new_exp_avg / (k.curvature_gain * hessian + float(1e-15));
    const Floats param = x[0];
    const Floats shared = select((float(-1.0) < ratio) || (ratio != ratio), ratio, splat(float(-1.0)));
    const Floats new_param = k.shrink * param - k.lr * select((shared < float(1.0)) || (shared != shared), shared, splat(float(1.0)));
    const Floats update = new_param - param;
    x[0] = new_param;
    x[2] = new_exp_avg;
    terms[0] = new_param * new_param;
    terms[1] = update * update;
  }
};

}  // namespace fusedopt
