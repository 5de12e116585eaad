// Generated from fusedopt.optim.yogi.YogiRule by `make generate`. Do not edit.
#pragma once

#include "core/stage.h"

namespace fusedopt {

struct YogiStage0 : StageDefaults {
  static constexpr const char* kId = "yogi_0_b145119466d8";
  static constexpr unsigned kReads = 0b1111;  // param, grad, exp_avg, exp_avg_sq
  static constexpr unsigned kWrites = 0b1101;  // param, exp_avg, exp_avg_sq
  static constexpr unsigned kHoldsSigned = 0b100;  // exp_avg
  static constexpr unsigned kHoldsSquares = 0b1000;  // exp_avg_sq
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 4;

  struct Coefficients {
    bool test;
    float initial_accumulator;
    bool test_2;
    float grad_factor;
    float weight_decay;
    bool has_weight_decay;
    float beta1;
    float gain;
    float factor;
    float step_size;
    float inverse_root;
    float eps;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double lr = tensor.option(4);
    const double beta1 = tensor.option(5);
    const double step = tensor.step();
    const double step_size = lr / (1.0 - powi(beta1, step));
    const double initial_accumulator = tensor.option(6);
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
    const double weight_decay = tensor.option(7);
    const double gain = 1.0 - beta1;
    const double beta2 = tensor.option(8);
    const double correction = 1.0 - powi(beta2, step);
    const double eps = tensor.option(9);
    const double inverse_root = 1.0 / root(correction);
    k.test = step == 1.0;
    k.initial_accumulator = float(initial_accumulator);
    k.test_2 = step == 1.0;
    k.grad_factor = float(grad_factor);
    k.weight_decay = float(weight_decay);
    k.has_weight_decay = weight_decay != 0.0;
    k.beta1 = float(beta1);
    k.gain = float(gain);
    k.factor = float(1.0 - beta2);
    k.step_size = float(step_size);
    k.inverse_root = float(inverse_root);
    k.eps = float(eps);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats exp_avg = x[2];
    const Floats exp_avg_sq = x[3];
    const Floats m = select(k.test && (exp_avg == float(0.0)), splat(k.initial_accumulator), exp_avg);
    const Floats v = select(k.test_2 && (exp_avg_sq == float(0.0)), splat(k.initial_accumulator), exp_avg_sq);
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats param = x[0];
    const Floats g = select(k.has_weight_decay, scaled_grad + k.weight_decay * param, scaled_grad);
    const Floats square = g * g;
    const Floats new_exp_avg = k.beta1 * m + k.gain * g;
    const Floats shared = v - square;
    const Floats new_exp_avg_sq = v - k.factor * select(float(0.0) < shared, splat(float(1.0)), select(shared < float(0.0), splat(float(-1.0)), shared)) * square;
    const Floats new_param = param - k.step_size * new_exp_avg / (root(new_exp_avg_sq) * k.inverse_root + k.eps);
    x[0] = new_param;
    x[2] = new_exp_avg;
    x[3] = new_exp_avg_sq;
  }
};

struct YogiWithNormsStage0 : StageDefaults {
  static constexpr const char* kId = "yogi_with_norms_0_5643878cb7eb";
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
    bool test;
    float initial_accumulator;
    bool test_2;
    float grad_factor;
    float weight_decay;
    bool has_weight_decay;
    float beta1;
    float gain;
    float factor;
    float step_size;
    float inverse_root;
    float eps;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double lr = tensor.option(4);
    const double beta1 = tensor.option(5);
    const double step = tensor.step();
    const double step_size = lr / (1.0 - powi(beta1, step));
    const double initial_accumulator = tensor.option(6);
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
    const double weight_decay = tensor.option(7);
    const double gain = 1.0 - beta1;
    const double beta2 = tensor.option(8);
    const double correction = 1.0 - powi(beta2, step);
    const double eps = tensor.option(9);
    const double inverse_root = 1.0 / root(correction);
    k.test = step == 1.0;
    k.initial_accumulator = float(initial_accumulator);
    k.test_2 = step == 1.0;
    k.grad_factor = float(grad_factor);
    k.weight_decay = float(weight_decay);
    k.has_weight_decay = weight_decay != 0.0;
    k.beta1 = float(beta1);
    k.gain = float(gain);
    k.factor = float(1.0 - beta2);
    k.step_size = float(step_size);
    k.inverse_root = float(inverse_root);
    k.eps = float(eps);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats exp_avg = x[2];
    const Floats exp_avg_sq = x[3];
    const Floats m = select(k.test && (exp_avg == float(0.0)), splat(k.initial_accumulator), exp_avg);
    const Floats v = select(k.test_2 && (exp_avg_sq == float(0.0)), splat(k.initial_accumulator), exp_avg_sq);
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats param = x[0];
    const Floats g = select(k.has_weight_decay, scaled_grad + k.weight_decay * param, scaled_grad);
    const Floats square = g * g;
    const Floats new_exp_avg = k.beta1 * m + k.gain * g;
    const Floats shared = v - square;
    const Floats new_exp_avg_sq = v - k.factor * select(float(0.0) < shared, splat(float(1.0)), select(shared < float(0.0), splat(float(-1.0)), shared)) * square;
    const Floats new_param = param - k.step_size * new_exp_avg / (root(new_exp_avg_sq) * k.inverse_root + k.eps);
    const Floats update = new_param - param;
    x[0] = new_param;
    x[2] = new_exp_avg;
    x[3] = new_exp_avg_sq;
    terms[0] = new_param * new_param;
    terms[1] = update * update;
  }
};

}  // namespace fusedopt
