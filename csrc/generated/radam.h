// Generated from fusedopt.optim.radam.RadamRule by `make generate`. Do not edit.
#pragma once

#include "core/stage.h"

namespace fusedopt {

struct RadamStage0 : StageDefaults {
  static constexpr const char* kId = "radam_0_dd3e43ddd926";
  static constexpr unsigned kReads = 0b1111;  // param, grad, exp_avg, exp_avg_sq
  static constexpr unsigned kWrites = 0b1101;  // param, exp_avg, exp_avg_sq
  static constexpr unsigned kHoldsSigned = 0b100;  // exp_avg
  static constexpr unsigned kHoldsSquares = 0b1000;  // exp_avg_sq
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 4;

  struct Coefficients {
    float grad_factor;
    float l2;
    bool has_l2;
    float shrink;
    float beta1;
    float gain;
    float beta2;
    float square_gain;
    float step_size;
    float eps;
    bool adapts;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double beta2 = tensor.option(4);
    const double step = tensor.step();
    const double correction = 1.0 - powi(beta2, step);
    const double longest = 2.0 / (1.0 - beta2) - 1.0;
    const double length = longest - 2.0 * step * powi(beta2, step) / correction;
    const double variance_ratio = (length - 4.0) * (length - 2.0) * longest / ((longest - 4.0) * (longest - 2.0) * length);
    const double rectification = root(variance_ratio * correction);
    const bool adapts = 5.0 < length;
    const double lr = tensor.option(5);
    const double beta1 = tensor.option(6);
    const double step_size = lr / (1.0 - powi(beta1, step)) * select(adapts, rectification, 1.0);
    const double decoupled_weight_decay = tensor.option(7);
    const double weight_decay = tensor.option(8);
    const double l2 = select(decoupled_weight_decay != 0.0, 0.0, weight_decay);
    const double shrink = select(decoupled_weight_decay != 0.0, 1.0 - lr * weight_decay, 1.0);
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
    const double gain = 1.0 - beta1;
    const double square_gain = 1.0 - beta2;
    const double eps = tensor.option(9);
    k.grad_factor = float(grad_factor);
    k.l2 = float(l2);
    k.has_l2 = l2 != 0.0;
    k.shrink = float(shrink);
    k.beta1 = float(beta1);
    k.gain = float(gain);
    k.beta2 = float(beta2);
    k.square_gain = float(square_gain);
    k.step_size = float(step_size);
    k.eps = float(eps);
    k.adapts = adapts;
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats param = x[0];
    const Floats g = select(k.has_l2, scaled_grad + k.l2 * param, scaled_grad);
    const Floats param_2 = k.shrink * param;
    const Floats exp_avg = x[2];
    const Floats new_exp_avg = k.beta1 * exp_avg + k.gain * g;
    const Floats exp_avg_sq = x[3];
    const Floats new_exp_avg_sq = k.beta2 * exp_avg_sq + k.square_gain * g * g;
    const Floats new_param = param_2 - k.step_size * new_exp_avg / select(k.adapts, root(new_exp_avg_sq) + k.eps, splat(float(1.0)));
    x[0] = new_param;
    x[2] = new_exp_avg;
    x[3] = new_exp_avg_sq;
  }
};

struct RadamWithNormsStage0 : StageDefaults {
  static constexpr const char* kId = "radam_with_norms_0_e26b055941cd";
  static constexpr unsigned kReads = 0b1111;  // param, grad, exp_avg, exp_avg_sq
  static constexpr unsigned kWrites = 0b1101;  // param, exp_avg, exp_avg_sq
  static constexpr unsigned kHoldsSigned = 0b100;  // exp_avg
  static constexpr unsigned kHoldsSquares = 0b1000;  // exp_avg_sq
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 4;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
    float grad_factor;
    float l2;
    bool has_l2;
    float shrink;
    float beta1;
    float gain;
    float beta2;
    float square_gain;
    float step_size;
    float eps;
    bool adapts;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double beta2 = tensor.option(4);
    const double step = tensor.step();
    const double correction = 1.0 - powi(beta2, step);
    const double longest = 2.0 / (1.0 - beta2) - 1.0;
    const double length = longest - 2.0 * step * powi(beta2, step) / correction;
    const double variance_ratio = (length - 4.0) * (length - 2.0) * longest / ((longest - 4.0) * (longest - 2.0) * length);
    const double rectification = root(variance_ratio * correction);
    const bool adapts = 5.0 < length;
    const double lr = tensor.option(5);
    const double beta1 = tensor.option(6);
    const double step_size = lr / (1.0 - powi(beta1, step)) * select(adapts, rectification, 1.0);
    const double decoupled_weight_decay = tensor.option(7);
    const double weight_decay = tensor.option(8);
    const double l2 = select(decoupled_weight_decay != 0.0, 0.0, weight_decay);
    const double shrink = select(decoupled_weight_decay != 0.0, 1.0 - lr * weight_decay, 1.0);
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
    const double gain = 1.0 - beta1;
    const double square_gain = 1.0 - beta2;
    const double eps = tensor.option(9);
    k.grad_factor = float(grad_factor);
    k.l2 = float(l2);
    k.has_l2 = l2 != 0.0;
    k.shrink = float(shrink);
    k.beta1 = float(beta1);
    k.gain = float(gain);
    k.beta2 = float(beta2);
    k.square_gain = float(square_gain);
    k.step_size = float(step_size);
    k.eps = float(eps);
    k.adapts = adapts;
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats param = x[0];
    const Floats g = select(k.has_l2, scaled_grad + k.l2 * param, scaled_grad);
    const Floats param_2 = k.shrink * param;
    const Floats exp_avg = x[2];
    const Floats new_exp_avg = k.beta1 * exp_avg + k.gain * g;
    const Floats exp_avg_sq = x[3];
    const Floats new_exp_avg_sq = k.beta2 * exp_avg_sq + k.square_gain * g * g;
    const Floats new_param = param_2 - k.step_size * new_exp_avg / select(k.adapts, root(new_exp_avg_sq) + k.eps, splat(float(1.0)));
    const Floats update = new_param - param;
    x[0] = new_param;
    x[2] = new_exp_avg;
    x[3] = new_exp_avg_sq;
    terms[0] = new_param * new_param;
    terms[1] = update * update;
  }
};

}  // namespace fusedopt
