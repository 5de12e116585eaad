// Generated from fusedopt.optim.adamax.AdamaxRule by `make generate`. Do not edit.
#pragma once

#include "core/stage.h"

namespace fusedopt {

struct AdamaxStage0 : StageDefaults {
  static constexpr const char* kId = "adamax_0_a60c6831d28c";
  static constexpr unsigned kReads = 0b1111;  // param, grad, exp_avg, exp_inf
  static constexpr unsigned kWrites = 0b1101;  // param, exp_avg, exp_inf
  static constexpr unsigned kHoldsSigned = 0b100;  // exp_avg
  static constexpr unsigned kHoldsMagnitudes = 0b1000;  // exp_inf
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 4;

  struct Coefficients {
    float grad_factor;
    float weight_decay;
    bool has_weight_decay;
    float beta1;
    float gain;
    float beta2;
    float eps;
    float step_size;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double lr = tensor.option(4);
    const double beta1 = tensor.option(5);
    const double step = tensor.step();
    const double step_size = lr / (1.0 - powi(beta1, step));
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
    const double weight_decay = tensor.option(6);
    const double gain = 1.0 - beta1;
    const double beta2 = tensor.option(7);
    const double eps = tensor.option(8);
    k.grad_factor = float(grad_factor);
    k.weight_decay = float(weight_decay);
    k.has_weight_decay = weight_decay != 0.0;
    k.beta1 = float(beta1);
    k.gain = float(gain);
    k.beta2 = float(beta2);
    k.eps = float(eps);
    k.step_size = float(step_size);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats param = x[0];
    const Floats g = select(k.has_weight_decay, scaled_grad + k.weight_decay * param, scaled_grad);
    const Floats exp_avg = x[2];
    const Floats new_exp_avg = k.beta1 * exp_avg + k.gain * g;
    const Floats exp_inf = x[3];
    const Floats shared = k.beta2 * exp_inf;
    const Floats shared_2 = magnitude(g) + k.eps;
    const Floats new_exp_inf = select((shared_2 < shared) || (shared != shared), shared, shared_2);
    const Floats new_param = param - k.step_size * new_exp_avg / new_exp_inf;
    x[0] = new_param;
    x[2] = new_exp_avg;
    x[3] = new_exp_inf;
  }
};

struct AdamaxWithNormsStage0 : StageDefaults {
  static constexpr const char* kId = "adamax_with_norms_0_cec3e050c687";
  static constexpr unsigned kReads = 0b1111;  // param, grad, exp_avg, exp_inf
  static constexpr unsigned kWrites = 0b1101;  // param, exp_avg, exp_inf
  static constexpr unsigned kHoldsSigned = 0b100;  // exp_avg
  static constexpr unsigned kHoldsMagnitudes = 0b1000;  // exp_inf
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 4;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
    float grad_factor;
    float weight_decay;
    bool has_weight_decay;
    float beta1;
    float gain;
    float beta2;
    float eps;
    float step_size;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double lr = tensor.option(4);
    const double beta1 = tensor.option(5);
    const double step = tensor.step();
    const double step_size = lr / (1.0 - powi(beta1, step));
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
    const double weight_decay = tensor.option(6);
    const double gain = 1.0 - beta1;
    const double beta2 = tensor.option(7);
    const double eps = tensor.option(8);
    k.grad_factor = float(grad_factor);
    k.weight_decay = float(weight_decay);
    k.has_weight_decay = weight_decay != 0.0;
    k.beta1 = float(beta1);
    k.gain = float(gain);
    k.beta2 = float(beta2);
    k.eps = float(eps);
    k.step_size = float(step_size);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats param = x[0];
    const Floats g = select(k.has_weight_decay, scaled_grad + k.weight_decay * param, scaled_grad);
    const Floats exp_avg = x[2];
    const Floats new_exp_avg = k.beta1 * exp_avg + k.gain * g;
    const Floats exp_inf = x[3];
    const Floats shared = k.beta2 * exp_inf;
    const Floats shared_2 = magnitude(g) + k.eps;
    const Floats new_exp_inf = select((shared_2 < shared) || (shared != shared), shared, shared_2);
    const Floats new_param = param - k.step_size * new_exp_avg / new_exp_inf;
    const Floats update = new_param - param;
    x[0] = new_param;
    x[2] = new_exp_avg;
    x[3] = new_exp_inf;
    terms[0] = new_param * new_param;
    terms[1] = update * update;
  }
};

}  // namespace fusedopt
