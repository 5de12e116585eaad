// Generated from fusedopt.optim.sgd.SgdRule by `make generate`. Do not edit.
#pragma once

#include "core/stage.h"

namespace fusedopt {

struct SgdStage0 : StageDefaults {
  static constexpr const char* kId = "sgd_0_98b9025fc680";
  static constexpr unsigned kReads = 0b11;  // param, grad
  static constexpr unsigned kWrites = 0b1;  // param
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 2;

  struct Coefficients {
    float grad_factor;
    float early_decay;
    bool has_early_decay;
    float late_decay;
    bool has_late_decay;
    float lr;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double wd_after_momentum = tensor.option(4);
    const double weight_decay = tensor.option(5);
    const double early_decay = select(wd_after_momentum != 0.0, 0.0, weight_decay);
    const double late_decay = select(wd_after_momentum != 0.0, weight_decay, 0.0);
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
    const double lr = tensor.option(6);
    k.grad_factor = float(grad_factor);
    k.early_decay = float(early_decay);
    k.has_early_decay = early_decay != 0.0;
    k.late_decay = float(late_decay);
    k.has_late_decay = late_decay != 0.0;
    k.lr = float(lr);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats param = x[0];
    const Floats d = select(k.has_early_decay, scaled_grad + k.early_decay * param, scaled_grad);
    const Floats new_param = param - k.lr * select(k.has_late_decay, d + k.late_decay * param, d);
    x[0] = new_param;
  }
};

struct SgdMomentumStage0 : StageDefaults {
  static constexpr const char* kId = "sgd_momentum_0_4c1af908d96f";
  static constexpr unsigned kReads = 0b111;  // param, grad, momentum_buffer
  static constexpr unsigned kWrites = 0b101;  // param, momentum_buffer
  static constexpr unsigned kHoldsSigned = 0b100;  // momentum_buffer
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 3;

  struct Coefficients {
    float grad_factor;
    float early_decay;
    bool has_early_decay;
    float momentum;
    float gain;
    bool first_step;
    bool has_nesterov;
    float late_decay;
    bool has_late_decay;
    float lr;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double wd_after_momentum = tensor.option(4);
    const double weight_decay = tensor.option(5);
    const double early_decay = select(wd_after_momentum != 0.0, 0.0, weight_decay);
    const double late_decay = select(wd_after_momentum != 0.0, weight_decay, 0.0);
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
    const double step = tensor.step();
    const bool first_step = step == 1.0;
    const double dampening = tensor.option(6);
    const double gain = 1.0 - dampening;
    const double momentum = tensor.option(7);
    const double nesterov = tensor.option(8);
    const double lr = tensor.option(9);
    k.grad_factor = float(grad_factor);
    k.early_decay = float(early_decay);
    k.has_early_decay = early_decay != 0.0;
    k.momentum = float(momentum);
    k.gain = float(gain);
    k.first_step = first_step;
    k.has_nesterov = nesterov != 0.0;
    k.late_decay = float(late_decay);
    k.has_late_decay = late_decay != 0.0;
    k.lr = float(lr);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats param = x[0];
    const Floats d = select(k.has_early_decay, scaled_grad + k.early_decay * param, scaled_grad);
    const Floats momentum_buffer = x[2];
    const Floats new_momentum_buffer = select(k.first_step, d, k.momentum * momentum_buffer + k.gain * d);
    const Floats d_2 = select(k.has_nesterov, d + k.momentum * new_momentum_buffer, new_momentum_buffer);
    const Floats new_param = param - k.lr * select(k.has_late_decay, d_2 + k.late_decay * param, d_2);
    x[0] = new_param;
    x[2] = new_momentum_buffer;
  }
};

struct SgdWithNormsStage0 : StageDefaults {
  static constexpr const char* kId = "sgd_with_norms_0_11b1f4600c13";
  static constexpr unsigned kReads = 0b11;  // param, grad
  static constexpr unsigned kWrites = 0b1;  // param
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 2;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 2;

  struct Coefficients {
    float grad_factor;
    float early_decay;
    bool has_early_decay;
    float late_decay;
    bool has_late_decay;
    float lr;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double wd_after_momentum = tensor.option(4);
    const double weight_decay = tensor.option(5);
    const double early_decay = select(wd_after_momentum != 0.0, 0.0, weight_decay);
    const double late_decay = select(wd_after_momentum != 0.0, weight_decay, 0.0);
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
    const double lr = tensor.option(6);
    k.grad_factor = float(grad_factor);
    k.early_decay = float(early_decay);
    k.has_early_decay = early_decay != 0.0;
    k.late_decay = float(late_decay);
    k.has_late_decay = late_decay != 0.0;
    k.lr = float(lr);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats param = x[0];
    const Floats d = select(k.has_early_decay, scaled_grad + k.early_decay * param, scaled_grad);
    const Floats new_param = param - k.lr * select(k.has_late_decay, d + k.late_decay * param, d);
    const Floats update = new_param - param;
    x[0] = new_param;
    terms[0] = new_param * new_param;
    terms[1] = update * update;
  }
};

struct SgdMomentumWithNormsStage0 : StageDefaults {
  static constexpr const char* kId = "sgd_momentum_with_norms_0_8593548df473";
  static constexpr unsigned kReads = 0b111;  // param, grad, momentum_buffer
  static constexpr unsigned kWrites = 0b101;  // param, momentum_buffer
  static constexpr unsigned kHoldsSigned = 0b100;  // momentum_buffer
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 3;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 2;

  struct Coefficients {
    float grad_factor;
    float early_decay;
    bool has_early_decay;
    float momentum;
    float gain;
    bool first_step;
    bool has_nesterov;
    float late_decay;
    bool has_late_decay;
    float lr;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double wd_after_momentum = tensor.option(4);
    const double weight_decay = tensor.option(5);
    const double early_decay = select(wd_after_momentum != 0.0, 0.0, weight_decay);
    const double late_decay = select(wd_after_momentum != 0.0, weight_decay, 0.0);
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
    const double step = tensor.step();
    const bool first_step = step == 1.0;
    const double dampening = tensor.option(6);
    const double gain = 1.0 - dampening;
    const double momentum = tensor.option(7);
    const double nesterov = tensor.option(8);
    const double lr = tensor.option(9);
    k.grad_factor = float(grad_factor);
    k.early_decay = float(early_decay);
    k.has_early_decay = early_decay != 0.0;
    k.momentum = float(momentum);
    k.gain = float(gain);
    k.first_step = first_step;
    k.has_nesterov = nesterov != 0.0;
    k.late_decay = float(late_decay);
    k.has_late_decay = late_decay != 0.0;
    k.lr = float(lr);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats param = x[0];
    const Floats d = select(k.has_early_decay, scaled_grad + k.early_decay * param, scaled_grad);
    const Floats momentum_buffer = x[2];
    const Floats new_momentum_buffer = select(k.first_step, d, k.momentum * momentum_buffer + k.gain * d);
    const Floats d_2 = select(k.has_nesterov, d + k.momentum * new_momentum_buffer, new_momentum_buffer);
    const Floats new_param = param - k.lr * select(k.has_late_decay, d_2 + k.late_decay * param, d_2);
    const Floats update = new_param - param;
    x[0] = new_param;
    x[2] = new_momentum_buffer;
    terms[0] = new_param * new_param;
    terms[1] = update * update;
  }
};

}  // namespace fusedopt
