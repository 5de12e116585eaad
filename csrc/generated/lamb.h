// Generated from fusedopt.optim.lamb.LambRule by `make generate`. Do not edit.
#pragma once

#include "core/primitives.h"

namespace fusedopt {

struct LambStage0 {
  static constexpr const char* kId = "lamb_0_877c3a56f52e";
  static constexpr bool kAdvancesStep = true;
  static constexpr int kStates = 2;
  static constexpr int kSums = 2;
  static constexpr unsigned kReads = 0b1111;  // param, grad, exp_avg, exp_avg_sq
  static constexpr unsigned kWrites = 0b1100;  // exp_avg, exp_avg_sq

  struct Coefficients {
    float grad_factor;
    float beta1;
    float gain;
    float beta2;
    float square_gain;
    float inverse_root;
    float eps;
    float inverse_c1;
    float weight_decay;
    bool has_weight_decay;
  };

  static FUSEDOPT_INLINE void finish(const Scalars& tensor, Coefficients& k) {
    const double beta1 = tensor.option(3);
    const double step = tensor.step();
    const double c1 = 1.0 - powi(beta1, step);
    const double beta2 = tensor.option(4);
    const double c2 = 1.0 - powi(beta2, step);
    const double max_grad_norm = tensor.option(1);
    const double grad_norm = tensor.grad_norm();
    const double shared = grad_norm / max_grad_norm;
    const double clip = select(max_grad_norm != 0.0, 1.0 / select((1.0 < shared) || (shared != shared), shared, 1.0), 1.0);
    const double maximize = tensor.option(2);
    const double grad_scale = tensor.option(0);
    const double grad_factor = select(maximize != 0.0, clip * -1.0, clip) / grad_scale;
    const double gain = 1.0 - beta1;
    const double square_gain = 1.0 - beta2;
    const double bias_correction = tensor.option(5);
    const double inverse_c1 = select(bias_correction != 0.0, 1.0 / c1, 1.0);
    const double correction = select(bias_correction != 0.0, c2, 1.0);
    const double eps = tensor.option(6);
    const double inverse_root = 1.0 / root(correction);
    const double weight_decay = tensor.option(7);
    k.grad_factor = float(grad_factor);
    k.beta1 = float(beta1);
    k.gain = float(gain);
    k.beta2 = float(beta2);
    k.square_gain = float(square_gain);
    k.inverse_root = float(inverse_root);
    k.eps = float(eps);
    k.inverse_c1 = float(inverse_c1);
    k.weight_decay = float(weight_decay);
    k.has_weight_decay = weight_decay != 0.0;
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, Floats* terms) {
    const Floats exp_avg = x[2];
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats new_exp_avg = k.beta1 * exp_avg + k.gain * scaled_grad;
    const Floats exp_avg_sq = x[3];
    const Floats new_exp_avg_sq = k.beta2 * exp_avg_sq + k.square_gain * scaled_grad * scaled_grad;
    const Floats param = x[0];
    const Floats rms = root(new_exp_avg_sq) * k.inverse_root + k.eps;
    const Floats direction = new_exp_avg * k.inverse_c1 / rms;
    const Floats shared = select(k.has_weight_decay, direction + k.weight_decay * param, direction);
    x[2] = new_exp_avg;
    x[3] = new_exp_avg_sq;
    terms[0] = param * param;
    terms[1] = shared * shared;
  }
};

struct LambStage1 {
  static constexpr const char* kId = "lamb_1_877c3a56f52e";
  static constexpr bool kAdvancesStep = false;
  static constexpr int kStates = 2;
  static constexpr int kSums = 0;
  static constexpr unsigned kReads = 0b1101;  // param, exp_avg, exp_avg_sq
  static constexpr unsigned kWrites = 0b1;  // param

  struct Coefficients {
    float inverse_root;
    float eps;
    float inverse_c1;
    float weight_decay;
    bool has_weight_decay;
    float step_size;
  };

  static FUSEDOPT_INLINE void finish(const Scalars& tensor, Coefficients& k) {
    const double beta1 = tensor.option(3);
    const double step = tensor.step();
    const double c1 = 1.0 - powi(beta1, step);
    const double beta2 = tensor.option(4);
    const double c2 = 1.0 - powi(beta2, step);
    const double bias_correction = tensor.option(5);
    const double eps = tensor.option(6);
    const double weight_decay = tensor.option(7);
    const double sum0 = tensor.sum(0);
    const double sum1 = tensor.sum(1);
    const double param_norm = root(sum0);
    const double adam_norm = root(sum1);
    const double clamp_value = tensor.option(8);
    const double weight_norm = select((param_norm < clamp_value) || (param_norm != param_norm), param_norm, clamp_value);
    const double always_adapt = tensor.option(9);
    const bool adapts = (((weight_decay != 0.0) || (always_adapt != 0.0)) && (weight_norm != 0.0)) && (adam_norm != 0.0);
    const double ratio = select(adapts, weight_norm / adam_norm, 1.0);
    const double trust_clip = tensor.option(10);
    const double new_trust_ratio = select(trust_clip != 0.0, select((ratio < 1.0) || (ratio != ratio), ratio, 1.0), ratio);
    const double lr = tensor.option(11);
    const double debias = tensor.option(12);
    const double adam = tensor.option(13);
    const double step_size = lr * select(debias != 0.0, root(c2) / c1, 1.0) * select(adam != 0.0, 1.0, new_trust_ratio);
    const double inverse_c1 = select(bias_correction != 0.0, 1.0 / c1, 1.0);
    const double correction = select(bias_correction != 0.0, c2, 1.0);
    const double inverse_root = 1.0 / root(correction);
    k.inverse_root = float(inverse_root);
    k.eps = float(eps);
    k.inverse_c1 = float(inverse_c1);
    k.weight_decay = float(weight_decay);
    k.has_weight_decay = weight_decay != 0.0;
    k.step_size = float(step_size);
    tensor.scalar(kStates + 0) = weight_norm;
    tensor.scalar(kStates + 1) = adam_norm;
    tensor.scalar(kStates + 2) = new_trust_ratio;
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, Floats*) {
    const Floats param = x[0];
    const Floats exp_avg_sq = x[3];
    const Floats rms = root(exp_avg_sq) * k.inverse_root + k.eps;
    const Floats exp_avg = x[2];
    const Floats direction = exp_avg * k.inverse_c1 / rms;
    const Floats new_param = param - k.step_size * select(k.has_weight_decay, direction + k.weight_decay * param, direction);
    x[0] = new_param;
  }
};

}  // namespace fusedopt
