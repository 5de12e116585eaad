// Generated from fusedopt.optim.adagrad.AdagradRule by `make generate`. Do not edit.
#pragma once

#include "core/stage.h"

namespace fusedopt {

struct AdagradStage0 : StageDefaults {
  static constexpr const char* kId = "adagrad_0_a484a276ab64";
  static constexpr unsigned kReads = 0b111;  // param, grad, sum
  static constexpr unsigned kWrites = 0b101;  // param, sum
  static constexpr unsigned kHoldsSquares = 0b100;  // sum
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 3;

  struct Coefficients {
    float grad_factor;
    float l2;
    bool has_l2;
    float shrink;
    bool test;
    float initial_accumulator_value;
    float step_size;
    float eps;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double lr = tensor.option(4);
    const double step = tensor.step();
    const double lr_decay = tensor.option(5);
    const double step_size = lr / (1.0 + (step - 1.0) * lr_decay);
    const double decoupled_weight_decay = tensor.option(6);
    const double weight_decay = tensor.option(7);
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
    const double initial_accumulator_value = tensor.option(8);
    const double eps = tensor.option(9);
    k.grad_factor = float(grad_factor);
    k.l2 = float(l2);
    k.has_l2 = l2 != 0.0;
    k.shrink = float(shrink);
    k.test = step == 1.0;
    k.initial_accumulator_value = float(initial_accumulator_value);
    k.step_size = float(step_size);
    k.eps = float(eps);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats param = x[0];
    const Floats g = select(k.has_l2, scaled_grad + k.l2 * param, scaled_grad);
    const Floats param_2 = k.shrink * param;
    const Floats sum = x[2];
    const Floats new_sum = select(k.test && (sum == float(0.0)), splat(k.initial_accumulator_value), sum) + g * g;
    const Floats new_param = param_2 - k.step_size * g / (root(new_sum) + k.eps);
    x[0] = new_param;
    x[2] = new_sum;
  }
};

struct AdagradWithNormsStage0 : StageDefaults {
  static constexpr const char* kId = "adagrad_with_norms_0_dfcdf7a97288";
  static constexpr unsigned kReads = 0b111;  // param, grad, sum
  static constexpr unsigned kWrites = 0b101;  // param, sum
  static constexpr unsigned kHoldsSquares = 0b100;  // sum
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 3;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
    float grad_factor;
    float l2;
    bool has_l2;
    float shrink;
    bool test;
    float initial_accumulator_value;
    float step_size;
    float eps;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double lr = tensor.option(4);
    const double step = tensor.step();
    const double lr_decay = tensor.option(5);
    const double step_size = lr / (1.0 + (step - 1.0) * lr_decay);
    const double decoupled_weight_decay = tensor.option(6);
    const double weight_decay = tensor.option(7);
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
    const double initial_accumulator_value = tensor.option(8);
    const double eps = tensor.option(9);
    k.grad_factor = float(grad_factor);
    k.l2 = float(l2);
    k.has_l2 = l2 != 0.0;
    k.shrink = float(shrink);
    k.test = step == 1.0;
    k.initial_accumulator_value = float(initial_accumulator_value);
    k.step_size = float(step_size);
    k.eps = float(eps);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats param = x[0];
    const Floats g = select(k.has_l2, scaled_grad + k.l2 * param, scaled_grad);
    const Floats param_2 = k.shrink * param;
    const Floats sum = x[2];
    const Floats new_sum = select(k.test && (sum == float(0.0)), splat(k.initial_accumulator_value), sum) + g * g;
    const Floats new_param = param_2 - k.step_size * g / (root(new_sum) + k.eps);
    const Floats update = new_param - param;
    x[0] = new_param;
    x[2] = new_sum;
    terms[0] = new_param * new_param;
    terms[1] = update * update;
  }
};

}  // namespace fusedopt
