// Generated from fusedopt.optim.lars.LarsRule by `make generate`. Do not edit.
#pragma once

#include "core/stage.h"

namespace fusedopt {

struct LarsStage0 : StageDefaults {
  static constexpr const char* kId = "lars_0_a1237421cd00";
  static constexpr unsigned kReads = 0b11;  // param, grad
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 2;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 2;

  struct Coefficients {
    float grad_factor;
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
    k.grad_factor = float(grad_factor);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats param = x[0];
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    terms[0] = param * param;
    terms[1] = scaled_grad * scaled_grad;
  }
};

struct LarsStage1 : StageDefaults {
  static constexpr const char* kId = "lars_1_a1237421cd00";
  static constexpr unsigned kReads = 0b11;  // param, grad
  static constexpr unsigned kWrites = 0b1;  // param
  static constexpr int kSlots = 2;

  struct Coefficients {
    float grad_factor;
    float decay;
    bool has_decay;
    float trust_ratio;
    float lr;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double max_grad_norm = tensor.option(1);
    const double grad_norm = tensor.grad_norm();
    const double tensor_grad_norm = tensor.tensor_grad_norm();
    const double max_tensor_grad_norm = tensor.option(3);
    const double maximize = tensor.option(2);
    const double grad_scale = tensor.option(0);
    const double value = tensor.sum(0);
    const double value_2 = tensor.sum(1);
    const double param_norm = root(value);
    const double g_norm = root(value_2);
    const double weight_decay = tensor.option(4);
    const double always_adapt = tensor.option(5);
    const bool adapts = (((weight_decay != 0.0) || (always_adapt != 0.0)) && (param_norm != 0.0)) && (g_norm != 0.0);
    const double trust_coefficient = tensor.option(6);
    const double eps = tensor.option(7);
    const double ratio = trust_coefficient * param_norm / (g_norm + weight_decay * param_norm + eps);
    const double lr = tensor.option(8);
    const double clipped_ratio = select(lr <= ratio, 1.0, ratio / lr);
    const double trust_clip = tensor.option(9);
    const double trust_ratio = select(adapts, select(trust_clip != 0.0, clipped_ratio, ratio), 1.0);
    const double decay = select(adapts, weight_decay, 0.0);
    const double padded_norm = grad_norm + 1e-06;
    const double clip = select(max_grad_norm != 0.0, select(padded_norm <= max_grad_norm, 1.0, max_grad_norm / padded_norm), 1.0);
    const double padded_norm_2 = tensor_grad_norm + 1e-06;
    const double own_clip = select(padded_norm_2 <= max_tensor_grad_norm, 1.0, max_tensor_grad_norm / padded_norm_2);
    const double clip_2 = select(max_tensor_grad_norm != 0.0, select((own_clip < clip) || (own_clip != own_clip), own_clip, clip), clip);
    const double grad_factor = select(maximize != 0.0, clip_2 * -1.0, clip_2) / grad_scale;
    k.grad_factor = float(grad_factor);
    k.decay = float(decay);
    k.has_decay = decay != 0.0;
    k.trust_ratio = float(trust_ratio);
    k.lr = float(lr);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats param = x[0];
    const Floats d = k.trust_ratio * select(k.has_decay, scaled_grad + k.decay * param, scaled_grad);
    const Floats new_param = param - k.lr * d;
    x[0] = new_param;
  }
};

struct LarsMomentumStage0 : StageDefaults {
  static constexpr const char* kId = "lars_momentum_0_98ca3b715b99";
  static constexpr unsigned kReads = 0b11;  // param, grad
  static constexpr unsigned kHoldsSigned = 0b100;  // momentum_buffer
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 3;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 2;

  struct Coefficients {
    float grad_factor;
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
    k.grad_factor = float(grad_factor);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats param = x[0];
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    terms[0] = param * param;
    terms[1] = scaled_grad * scaled_grad;
  }
};

struct LarsMomentumStage1 : StageDefaults {
  static constexpr const char* kId = "lars_momentum_1_98ca3b715b99";
  static constexpr unsigned kReads = 0b111;  // param, grad, momentum_buffer
  static constexpr unsigned kWrites = 0b101;  // param, momentum_buffer
  static constexpr unsigned kHoldsSigned = 0b100;  // momentum_buffer
  static constexpr int kSlots = 3;

  struct Coefficients {
    float grad_factor;
    float decay;
    bool has_decay;
    float trust_ratio;
    float momentum;
    float gain;
    bool first_step;
    bool has_nesterov;
    float lr;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double max_grad_norm = tensor.option(1);
    const double grad_norm = tensor.grad_norm();
    const double tensor_grad_norm = tensor.tensor_grad_norm();
    const double max_tensor_grad_norm = tensor.option(3);
    const double maximize = tensor.option(2);
    const double grad_scale = tensor.option(0);
    const double value = tensor.sum(0);
    const double value_2 = tensor.sum(1);
    const double param_norm = root(value);
    const double g_norm = root(value_2);
    const double weight_decay = tensor.option(4);
    const double always_adapt = tensor.option(5);
    const bool adapts = (((weight_decay != 0.0) || (always_adapt != 0.0)) && (param_norm != 0.0)) && (g_norm != 0.0);
    const double trust_coefficient = tensor.option(6);
    const double eps = tensor.option(7);
    const double ratio = trust_coefficient * param_norm / (g_norm + weight_decay * param_norm + eps);
    const double lr = tensor.option(8);
    const double clipped_ratio = select(lr <= ratio, 1.0, ratio / lr);
    const double trust_clip = tensor.option(9);
    const double trust_ratio = select(adapts, select(trust_clip != 0.0, clipped_ratio, ratio), 1.0);
    const double decay = select(adapts, weight_decay, 0.0);
    const double padded_norm = grad_norm + 1e-06;
    const double clip = select(max_grad_norm != 0.0, select(padded_norm <= max_grad_norm, 1.0, max_grad_norm / padded_norm), 1.0);
    const double padded_norm_2 = tensor_grad_norm + 1e-06;
    const double own_clip = select(padded_norm_2 <= max_tensor_grad_norm, 1.0, max_tensor_grad_norm / padded_norm_2);
    const double clip_2 = select(max_tensor_grad_norm != 0.0, select((own_clip < clip) || (own_clip != own_clip), own_clip, clip), clip);
    const double grad_factor = select(maximize != 0.0, clip_2 * -1.0, clip_2) / grad_scale;
    const double step = tensor.step();
    const bool first_step = step == 1.0;
    const double dampening = tensor.option(10);
    const double gain = 1.0 - dampening;
    const double momentum = tensor.option(11);
    const double nesterov = tensor.option(12);
    k.grad_factor = float(grad_factor);
    k.decay = float(decay);
    k.has_decay = decay != 0.0;
    k.trust_ratio = float(trust_ratio);
    k.momentum = float(momentum);
    k.gain = float(gain);
    k.first_step = first_step;
    k.has_nesterov = nesterov != 0.0;
    k.lr = float(lr);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats param = x[0];
    const Floats d = k.trust_ratio * select(k.has_decay, scaled_grad + k.decay * param, scaled_grad);
    const Floats momentum_buffer = x[2];
    const Floats new_momentum_buffer = select(k.first_step, d, k.momentum * momentum_buffer + k.gain * d);
    const Floats d_2 = select(k.has_nesterov, d + k.momentum * new_momentum_buffer, new_momentum_buffer);
    const Floats new_param = param - k.lr * d_2;
    x[0] = new_param;
    x[2] = new_momentum_buffer;
  }
};

struct LarsWithNormsStage1 : StageDefaults {
  static constexpr const char* kId = "lars_with_norms_1_aec20585cdbf";
  static constexpr unsigned kReads = 0b11;  // param, grad
  static constexpr unsigned kWrites = 0b1;  // param
  static constexpr int kSlots = 2;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 2;

  struct Coefficients {
    float grad_factor;
    float decay;
    bool has_decay;
    float trust_ratio;
    float lr;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double max_grad_norm = tensor.option(1);
    const double grad_norm = tensor.grad_norm();
    const double tensor_grad_norm = tensor.tensor_grad_norm();
    const double max_tensor_grad_norm = tensor.option(3);
    const double maximize = tensor.option(2);
    const double grad_scale = tensor.option(0);
    const double value = tensor.sum(0);
    const double value_2 = tensor.sum(1);
    const double param_norm = root(value);
    const double g_norm = root(value_2);
    const double weight_decay = tensor.option(4);
    const double always_adapt = tensor.option(5);
    const bool adapts = (((weight_decay != 0.0) || (always_adapt != 0.0)) && (param_norm != 0.0)) && (g_norm != 0.0);
    const double trust_coefficient = tensor.option(6);
    const double eps = tensor.option(7);
    const double ratio = trust_coefficient * param_norm / (g_norm + weight_decay * param_norm + eps);
    const double lr = tensor.option(8);
    const double clipped_ratio = select(lr <= ratio, 1.0, ratio / lr);
    const double trust_clip = tensor.option(9);
    const double trust_ratio = select(adapts, select(trust_clip != 0.0, clipped_ratio, ratio), 1.0);
    const double decay = select(adapts, weight_decay, 0.0);
    const double padded_norm = grad_norm + 1e-06;
    const double clip = select(max_grad_norm != 0.0, select(padded_norm <= max_grad_norm, 1.0, max_grad_norm / padded_norm), 1.0);
    const double padded_norm_2 = tensor_grad_norm + 1e-06;
    const double own_clip = select(padded_norm_2 <= max_tensor_grad_norm, 1.0, max_tensor_grad_norm / padded_norm_2);
    const double clip_2 = select(max_tensor_grad_norm != 0.0, select((own_clip < clip) || (own_clip != own_clip), own_clip, clip), clip);
    const double grad_factor = select(maximize != 0.0, clip_2 * -1.0, clip_2) / grad_scale;
    k.grad_factor = float(grad_factor);
    k.decay = float(decay);
    k.has_decay = decay != 0.0;
    k.trust_ratio = float(trust_ratio);
    k.lr = float(lr);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats param = x[0];
    const Floats d = k.trust_ratio * select(k.has_decay, scaled_grad + k.decay * param, scaled_grad);
    const Floats new_param = param - k.lr * d;
    const Floats update = new_param - param;
    x[0] = new_param;
    terms[0] = new_param * new_param;
    terms[1] = update * update;
  }
};

struct LarsMomentumWithNormsStage1 : StageDefaults {
  static constexpr const char* kId = "lars_momentum_with_norms_1_1e4f855e4c96";
  static constexpr unsigned kReads = 0b111;  // param, grad, momentum_buffer
  static constexpr unsigned kWrites = 0b101;  // param, momentum_buffer
  static constexpr unsigned kHoldsSigned = 0b100;  // momentum_buffer
  static constexpr int kSlots = 3;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 2;

  struct Coefficients {
    float grad_factor;
    float decay;
    bool has_decay;
    float trust_ratio;
    float momentum;
    float gain;
    bool first_step;
    bool has_nesterov;
    float lr;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double max_grad_norm = tensor.option(1);
    const double grad_norm = tensor.grad_norm();
    const double tensor_grad_norm = tensor.tensor_grad_norm();
    const double max_tensor_grad_norm = tensor.option(3);
    const double maximize = tensor.option(2);
    const double grad_scale = tensor.option(0);
    const double value = tensor.sum(0);
    const double value_2 = tensor.sum(1);
    const double param_norm = root(value);
    const double g_norm = root(value_2);
    const double weight_decay = tensor.option(4);
    const double always_adapt = tensor.option(5);
    const bool adapts = (((weight_decay != 0.0) || (always_adapt != 0.0)) && (param_norm != 0.0)) && (g_norm != 0.0);
    const double trust_coefficient = tensor.option(6);
    const double eps = tensor.option(7);
    const double ratio = trust_coefficient * param_norm / (g_norm + weight_decay * param_norm + eps);
    const double lr = tensor.option(8);
    const double clipped_ratio = select(lr <= ratio, 1.0, ratio / lr);
    const double trust_clip = tensor.option(9);
    const double trust_ratio = select(adapts, select(trust_clip != 0.0, clipped_ratio, ratio), 1.0);
    const double decay = select(adapts, weight_decay, 0.0);
    const double padded_norm = grad_norm + 1e-06;
    const double clip = select(max_grad_norm != 0.0, select(padded_norm <= max_grad_norm, 1.0, max_grad_norm / padded_norm), 1.0);
    const double padded_norm_2 = tensor_grad_norm + 1e-06;
    const double own_clip = select(padded_norm_2 <= max_tensor_grad_norm, 1.0, max_tensor_grad_norm / padded_norm_2);
    const double clip_2 = select(max_tensor_grad_norm != 0.0, select((own_clip < clip) || (own_clip != own_clip), own_clip, clip), clip);
    const double grad_factor = select(maximize != 0.0, clip_2 * -1.0, clip_2) / grad_scale;
    const double step = tensor.step();
    const bool first_step = step == 1.0;
    const double dampening = tensor.option(10);
    const double gain = 1.0 - dampening;
    const double momentum = tensor.option(11);
    const double nesterov = tensor.option(12);
    k.grad_factor = float(grad_factor);
    k.decay = float(decay);
    k.has_decay = decay != 0.0;
    k.trust_ratio = float(trust_ratio);
    k.momentum = float(momentum);
    k.gain = float(gain);
    k.first_step = first_step;
    k.has_nesterov = nesterov != 0.0;
    k.lr = float(lr);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats param = x[0];
    const Floats d = k.trust_ratio * select(k.has_decay, scaled_grad + k.decay * param, scaled_grad);
    const Floats momentum_buffer = x[2];
    const Floats new_momentum_buffer = select(k.first_step, d, k.momentum * momentum_buffer + k.gain * d);
    const Floats d_2 = select(k.has_nesterov, d + k.momentum * new_momentum_buffer, new_momentum_buffer);
    const Floats new_param = param - k.lr * d_2;
    const Floats update = new_param - param;
    x[0] = new_param;
    x[2] = new_momentum_buffer;
    terms[0] = new_param * new_param;
    terms[1] = update * update;
  }
};

}  // namespace fusedopt
