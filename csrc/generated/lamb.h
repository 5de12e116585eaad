// Generated from fusedopt.optim.lamb.LambRule by `make generate`. Do not edit.
#pragma once

#include "core/stage.h"

namespace fusedopt {

struct LambStage0 : StageDefaults {
  static constexpr const char* kId = "lamb_0_5c228ae3b134";
  static constexpr unsigned kReads = 0b1111;  // param, grad, exp_avg, exp_avg_sq
  static constexpr unsigned kWrites = 0b1100;  // exp_avg, exp_avg_sq
  static constexpr unsigned kHoldsSigned = 0b100;  // exp_avg
  static constexpr unsigned kHoldsSquares = 0b1000;  // exp_avg_sq
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 4;
  static constexpr int kFirstScalar = 2;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 2;

  struct Coefficients {
    float grad_factor;
    float l2;
    bool has_l2;
    float beta1;
    float gain;
    float beta2;
    float square_gain;
    float inverse_root;
    float eps;
    float inverse_c1;
    float decay;
    bool has_decay;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double beta1 = tensor.option(4);
    const double step = tensor.step();
    const double c1 = 1.0 - powi(beta1, step);
    const double beta2 = tensor.option(5);
    const double c2 = 1.0 - powi(beta2, step);
    const double adam_w_mode = tensor.option(6);
    const double weight_decay = tensor.option(7);
    const double l2 = select(adam_w_mode != 0.0, 0.0, weight_decay);
    const double decay = select(adam_w_mode != 0.0, weight_decay, 0.0);
    const double grad_averaging = tensor.option(8);
    const double gain = select(grad_averaging != 0.0, 1.0 - beta1, 1.0);
    const double max_grad_norm = tensor.option(1);
    const double grad_norm = tensor.grad_norm();
    const double shared = grad_norm / max_grad_norm;
    const double clip = select(max_grad_norm != 0.0, 1.0 / select((1.0 < shared) || (shared != shared), shared, 1.0), 1.0);
    const double tensor_grad_norm = tensor.tensor_grad_norm();
    const double max_tensor_grad_norm = tensor.option(3);
    const double padded_norm = tensor_grad_norm + 1e-06;
    const double own_clip = select(padded_norm <= max_tensor_grad_norm, 1.0, max_tensor_grad_norm / padded_norm);
    const double clip_2 = select(max_tensor_grad_norm != 0.0, select((own_clip < clip) || (own_clip != own_clip), own_clip, clip), clip);
    const double maximize = tensor.option(2);
    const double grad_scale = tensor.option(0);
    const double grad_factor = select(maximize != 0.0, clip_2 * -1.0, clip_2) / grad_scale;
    const double square_gain = 1.0 - beta2;
    const double bias_correction = tensor.option(9);
    const double inverse_c1 = select(bias_correction != 0.0, 1.0 / c1, 1.0);
    const double correction = select(bias_correction != 0.0, c2, 1.0);
    const double eps = tensor.option(10);
    const double inverse_root = 1.0 / root(correction);
    k.grad_factor = float(grad_factor);
    k.l2 = float(l2);
    k.has_l2 = l2 != 0.0;
    k.beta1 = float(beta1);
    k.gain = float(gain);
    k.beta2 = float(beta2);
    k.square_gain = float(square_gain);
    k.inverse_root = float(inverse_root);
    k.eps = float(eps);
    k.inverse_c1 = float(inverse_c1);
    k.decay = float(decay);
    k.has_decay = decay != 0.0;
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats param = x[0];
    const Floats g = select(k.has_l2, scaled_grad + k.l2 * param, scaled_grad);
    const Floats exp_avg = x[2];
    const Floats new_exp_avg = k.beta1 * exp_avg + k.gain * g;
    const Floats exp_avg_sq = x[3];
    const Floats new_exp_avg_sq = k.beta2 * exp_avg_sq + k.square_gain * g * g;
    const Floats rms = root(new_exp_avg_sq) * k.inverse_root + k.eps;
    const Floats direction = new_exp_avg * k.inverse_c1 / rms;
    const Floats shared = select(k.has_decay, direction + k.decay * param, direction);
    x[2] = new_exp_avg;
    x[3] = new_exp_avg_sq;
    terms[0] = param * param;
    terms[1] = shared * shared;
  }
};

struct LambStage1 : StageDefaults {
  static constexpr const char* kId = "lamb_1_5c228ae3b134";
  static constexpr unsigned kReads = 0b1101;  // param, exp_avg, exp_avg_sq
  static constexpr unsigned kWrites = 0b1;  // param
  static constexpr unsigned kHoldsSigned = 0b100;  // exp_avg
  static constexpr unsigned kHoldsSquares = 0b1000;  // exp_avg_sq
  static constexpr int kSlots = 4;
  static constexpr int kFirstScalar = 2;

  struct Coefficients {
    float inverse_root;
    float eps;
    float inverse_c1;
    float decay;
    bool has_decay;
    float step_size;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double beta1 = tensor.option(4);
    const double step = tensor.step();
    const double c1 = 1.0 - powi(beta1, step);
    const double beta2 = tensor.option(5);
    const double c2 = 1.0 - powi(beta2, step);
    const double adam_w_mode = tensor.option(6);
    const double weight_decay = tensor.option(7);
    const double decay = select(adam_w_mode != 0.0, weight_decay, 0.0);
    const double bias_correction = tensor.option(9);
    const double eps = tensor.option(10);
    const double value = tensor.sum(0);
    const double value_2 = tensor.sum(1);
    const double param_norm = root(value);
    const double adam_norm = root(value_2);
    const double clamp_value = tensor.option(11);
    const double weight_norm = select((param_norm < clamp_value) || (param_norm != param_norm), param_norm, clamp_value);
    const double always_adapt = tensor.option(12);
    const bool adapts = (((weight_decay != 0.0) || (always_adapt != 0.0)) && (weight_norm != 0.0)) && (adam_norm != 0.0);
    const double ratio = select(adapts, weight_norm / adam_norm, 1.0);
    const double trust_clip = tensor.option(13);
    const double new_trust_ratio = select(trust_clip != 0.0, select((ratio < 1.0) || (ratio != ratio), ratio, 1.0), ratio);
    const double lr = tensor.option(14);
    const double debias = tensor.option(15);
    const double adam = tensor.option(16);
    const double step_size = lr * select(debias != 0.0, root(c2) / c1, 1.0) * select(adam != 0.0, 1.0, new_trust_ratio);
    const double inverse_c1 = select(bias_correction != 0.0, 1.0 / c1, 1.0);
    const double correction = select(bias_correction != 0.0, c2, 1.0);
    const double inverse_root = 1.0 / root(correction);
    k.inverse_root = float(inverse_root);
    k.eps = float(eps);
    k.inverse_c1 = float(inverse_c1);
    k.decay = float(decay);
    k.has_decay = decay != 0.0;
    k.step_size = float(step_size);
    tensor.scalar(kFirstScalar + 0) = weight_norm;
    tensor.scalar(kFirstScalar + 1) = adam_norm;
    tensor.scalar(kFirstScalar + 2) = new_trust_ratio;
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats param = x[0];
    const Floats exp_avg_sq = x[3];
    const Floats rms = root(exp_avg_sq) * k.inverse_root + k.eps;
    const Floats exp_avg = x[2];
    const Floats direction = exp_avg * k.inverse_c1 / rms;
    const Floats new_param = param - k.step_size * select(k.has_decay, direction + k.decay * param, direction);
    x[0] = new_param;
  }
};

struct LambWithNormsStage1 : StageDefaults {
  static constexpr const char* kId = "lamb_with_norms_1_8492e6a8fa68";
  static constexpr unsigned kReads = 0b1101;  // param, exp_avg, exp_avg_sq
  static constexpr unsigned kWrites = 0b1;  // param
  static constexpr unsigned kHoldsSigned = 0b100;  // exp_avg
  static constexpr unsigned kHoldsSquares = 0b1000;  // exp_avg_sq
  static constexpr int kSlots = 4;
  static constexpr int kFirstScalar = 2;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 2;

  struct Coefficients {
    float inverse_root;
    float eps;
    float inverse_c1;
    float decay;
    bool has_decay;
    float step_size;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double beta1 = tensor.option(4);
    const double step = tensor.step();
    const double c1 = 1.0 - powi(beta1, step);
    const double beta2 = tensor.option(5);
    const double c2 = 1.0 - powi(beta2, step);
    const double adam_w_mode = tensor.option(6);
    const double weight_decay = tensor.option(7);
    const double decay = select(adam_w_mode != 0.0, weight_decay, 0.0);
    const double bias_correction = tensor.option(9);
    const double eps = tensor.option(10);
    const double value = tensor.sum(0);
    const double value_2 = tensor.sum(1);
    const double param_norm = root(value);
    const double adam_norm = root(value_2);
    const double clamp_value = tensor.option(11);
    const double weight_norm = select((param_norm < clamp_value) || (param_norm != param_norm), param_norm, clamp_value);
    const double always_adapt = tensor.option(12);
    const bool adapts = (((weight_decay != 0.0) || (always_adapt != 0.0)) && (weight_norm != 0.0)) && (adam_norm != 0.0);
    const double ratio = select(adapts, weight_norm / adam_norm, 1.0);
    const double trust_clip = tensor.option(13);
    const double new_trust_ratio = select(trust_clip != 0.0, select((ratio < 1.0) || (ratio != ratio), ratio, 1.0), ratio);
    const double lr = tensor.option(14);
    const double debias = tensor.option(15);
    const double adam = tensor.option(16);
    const double step_size = lr * select(debias != 0.0, root(c2) / c1, 1.0) * select(adam != 0.0, 1.0, new_trust_ratio);
    const double inverse_c1 = select(bias_correction != 0.0, 1.0 / c1, 1.0);
    const double correction = select(bias_correction != 0.0, c2, 1.0);
    const double inverse_root = 1.0 / root(correction);
    k.inverse_root = float(inverse_root);
    k.eps = float(eps);
    k.inverse_c1 = float(inverse_c1);
    k.decay = float(decay);
    k.has_decay = decay != 0.0;
    k.step_size = float(step_size);
    tensor.scalar(kFirstScalar + 0) = weight_norm;
    tensor.scalar(kFirstScalar + 1) = adam_norm;
    tensor.scalar(kFirstScalar + 2) = new_trust_ratio;
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats param = x[0];
    const Floats exp_avg_sq = x[3];
    const Floats rms = root(exp_avg_sq) * k.inverse_root + k.eps;
    const Floats exp_avg = x[2];
    const Floats direction = exp_avg * k.inverse_c1 / rms;
    const Floats new_param = param - k.step_size * select(k.has_decay, direction + k.decay * param, direction);
    const Floats update = new_param - param;
    x[0] = new_param;
    terms[0] = new_param * new_param;
    terms[1] = update * update;
  }
};

}  // namespace fusedopt
