// Generated from fusedopt.optim.adabound.AdaboundRule by `make generate`. Do not edit.
#pragma once

#include "core/stage.h"

namespace fusedopt {

struct AdaboundStage0 : StageDefaults {
  static constexpr const char* kId = "adabound_0_c4feaa93740f";
  static constexpr unsigned kReads = 0b1111;  // param, grad, exp_avg, exp_avg_sq
  static constexpr unsigned kWrites = 0b1101;  // param, exp_avg, exp_avg_sq
  static constexpr unsigned kHoldsSigned = 0b100;  // exp_avg
  static constexpr unsigned kHoldsSquares = 0b1000;  // exp_avg_sq
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 4;

  struct Coefficients {
    float grad_factor;
    float weight_decay;
    bool has_weight_decay;
    float beta1;
    float gain;
    float beta2;
    float square_gain;
    float eps;
    float step_size;
    float lower;
    float upper;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double lr = tensor.option(4);
    const double beta2 = tensor.option(5);
    const double step = tensor.step();
    const double beta1 = tensor.option(6);
    const double step_size = lr * root(1.0 - powi(beta2, step)) / (1.0 - powi(beta1, step));
    const double final_lr = tensor.option(7);
    const double base_lr = tensor.option(8);
    const double final_lr_2 = final_lr * lr / base_lr;
    const double gamma = tensor.option(9);
    const double lower = final_lr_2 * (1.0 - 1.0 / (gamma * step + 1.0));
    const double upper = final_lr_2 * (1.0 + 1.0 / (gamma * step));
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
    const double weight_decay = tensor.option(10);
    const double gain = 1.0 - beta1;
    const double square_gain = 1.0 - beta2;
    const double eps = tensor.option(11);
    k.grad_factor = float(grad_factor);
    k.weight_decay = float(weight_decay);
    k.has_weight_decay = weight_decay != 0.0;
    k.beta1 = float(beta1);
    k.gain = float(gain);
    k.beta2 = float(beta2);
    k.square_gain = float(square_gain);
    k.eps = float(eps);
    k.step_size = float(step_size);
    k.lower = float(lower);
    k.upper = float(upper);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats param = x[0];
    const Floats g = select(k.has_weight_decay, scaled_grad + k.weight_decay * param, scaled_grad);
    const Floats exp_avg = x[2];
    const Floats new_exp_avg = k.beta1 * exp_avg + k.gain * g;
    const Floats exp_avg_sq = x[3];
    const Floats new_exp_avg_sq = k.beta2 * exp_avg_sq + k.square_gain * g * g;
    const Floats shared = k.step_size / (root(new_exp_avg_sq) + k.eps);
    const Floats shared_2 = select((k.lower < shared) || (shared != shared), shared, splat(k.lower));
    const Floats new_param = param - new_exp_avg * select((shared_2 < k.upper) || (shared_2 != shared_2), shared_2, splat(k.upper));
    x[0] = new_param;
    x[2] = new_exp_avg;
    x[3] = new_exp_avg_sq;
  }
};

struct AdaboundAmsboundStage0 : StageDefaults {
  static constexpr const char* kId = "adabound_amsbound_0_b83197f44470";
  static constexpr unsigned kReads = 0b11111;  // param, grad, exp_avg, exp_avg_sq, max_exp_avg_sq
  static constexpr unsigned kWrites = 0b11101;  // param, exp_avg, exp_avg_sq, max_exp_avg_sq
  static constexpr unsigned kHoldsSigned = 0b100;  // exp_avg
  static constexpr unsigned kHoldsSquares = 0b10000;  // max_exp_avg_sq
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 5;

  struct Coefficients {
    float grad_factor;
    float weight_decay;
    bool has_weight_decay;
    float beta1;
    float gain;
    float beta2;
    float square_gain;
    float eps;
    float step_size;
    float lower;
    float upper;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double lr = tensor.option(4);
    const double beta2 = tensor.option(5);
    const double step = tensor.step();
    const double beta1 = tensor.option(6);
    const double step_size = lr * root(1.0 - powi(beta2, step)) / (1.0 - powi(beta1, step));
    const double final_lr = tensor.option(7);
    const double base_lr = tensor.option(8);
    const double final_lr_2 = final_lr * lr / base_lr;
    const double gamma = tensor.option(9);
    const double lower = final_lr_2 * (1.0 - 1.0 / (gamma * step + 1.0));
    const double upper = final_lr_2 * (1.0 + 1.0 / (gamma * step));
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
    const double weight_decay = tensor.option(10);
    const double gain = 1.0 - beta1;
    const double square_gain = 1.0 - beta2;
    const double eps = tensor.option(11);
    k.grad_factor = float(grad_factor);
    k.weight_decay = float(weight_decay);
    k.has_weight_decay = weight_decay != 0.0;
    k.beta1 = float(beta1);
    k.gain = float(gain);
    k.beta2 = float(beta2);
    k.square_gain = float(square_gain);
    k.eps = float(eps);
    k.step_size = float(step_size);
    k.lower = float(lower);
    k.upper = float(upper);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats param = x[0];
    const Floats g = select(k.has_weight_decay, scaled_grad + k.weight_decay * param, scaled_grad);
    const Floats exp_avg = x[2];
    const Floats new_exp_avg = k.beta1 * exp_avg + k.gain * g;
    const Floats exp_avg_sq = x[3];
    const Floats new_exp_avg_sq = k.beta2 * exp_avg_sq + k.square_gain * g * g;
    const Floats max_exp_avg_sq = x[4];
    const Floats new_max_exp_avg_sq = select((new_exp_avg_sq < max_exp_avg_sq) || (max_exp_avg_sq != max_exp_avg_sq), max_exp_avg_sq, new_exp_avg_sq);
    const Floats shared = k.step_size / (root(new_max_exp_avg_sq) + k.eps);
    const Floats shared_2 = select((k.lower < shared) || (shared != shared), shared, splat(k.lower));
    const Floats new_param = param - new_exp_avg * select((shared_2 < k.upper) || (shared_2 != shared_2), shared_2, splat(k.upper));
    x[0] = new_param;
    x[2] = new_exp_avg;
    x[3] = new_exp_avg_sq;
    x[4] = new_max_exp_avg_sq;
  }
};

struct AdaboundWithNormsStage0 : StageDefaults {
  static constexpr const char* kId = "adabound_with_norms_0_a43a9517c724";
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
    float weight_decay;
    bool has_weight_decay;
    float beta1;
    float gain;
    float beta2;
    float square_gain;
    float eps;
    float step_size;
    float lower;
    float upper;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double lr = tensor.option(4);
    const double beta2 = tensor.option(5);
    const double step = tensor.step();
    const double beta1 = tensor.option(6);
    const double step_size = lr * root(1.0 - powi(beta2, step)) / (1.0 - powi(beta1, step));
    const double final_lr = tensor.option(7);
    const double base_lr = tensor.option(8);
    const double final_lr_2 = final_lr * lr / base_lr;
    const double gamma = tensor.option(9);
    const double lower = final_lr_2 * (1.0 - 1.0 / (gamma * step + 1.0));
    const double upper = final_lr_2 * (1.0 + 1.0 / (gamma * step));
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
    const double weight_decay = tensor.option(10);
    const double gain = 1.0 - beta1;
    const double square_gain = 1.0 - beta2;
    const double eps = tensor.option(11);
    k.grad_factor = float(grad_factor);
    k.weight_decay = float(weight_decay);
    k.has_weight_decay = weight_decay != 0.0;
    k.beta1 = float(beta1);
    k.gain = float(gain);
    k.beta2 = float(beta2);
    k.square_gain = float(square_gain);
    k.eps = float(eps);
    k.step_size = float(step_size);
    k.lower = float(lower);
    k.upper = float(upper);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats param = x[0];
    const Floats g = select(k.has_weight_decay, scaled_grad + k.weight_decay * param, scaled_grad);
    const Floats exp_avg = x[2];
    const Floats new_exp_avg = k.beta1 * exp_avg + k.gain * g;
    const Floats exp_avg_sq = x[3];
    const Floats new_exp_avg_sq = k.beta2 * exp_avg_sq + k.square_gain * g * g;
    const Floats shared = k.step_size / (root(new_exp_avg_sq) + k.eps);
    const Floats shared_2 = select((k.lower < shared) || (shared != shared), shared, splat(k.lower));
    const Floats new_param = param - new_exp_avg * select((shared_2 < k.upper) || (shared_2 != shared_2), shared_2, splat(k.upper));
    const Floats update = new_param - param;
    x[0] = new_param;
    x[2] = new_exp_avg;
    x[3] = new_exp_avg_sq;
    terms[0] = new_param * new_param;
    terms[1] = update * update;
  }
};

struct AdaboundAmsboundWithNormsStage0 : StageDefaults {
  static constexpr const char* kId = "adabound_amsbound_with_norms_0_5c83c1cfac2b";
  static constexpr unsigned kReads = 0b11111;  // param, grad, exp_avg, exp_avg_sq, max_exp_avg_sq
  static constexpr unsigned kWrites = 0b11101;  // param, exp_avg, exp_avg_sq, max_exp_avg_sq
  static constexpr unsigned kHoldsSigned = 0b100;  // exp_avg
  static constexpr unsigned kHoldsSquares = 0b10000;  // max_exp_avg_sq
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 5;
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
    float square_gain;
    float eps;
    float step_size;
    float lower;
    float upper;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double lr = tensor.option(4);
    const double beta2 = tensor.option(5);
    const double step = tensor.step();
    const double beta1 = tensor.option(6);
    const double step_size = lr * root(1.0 - powi(beta2, step)) / (1.0 - powi(beta1, step));
    const double final_lr = tensor.option(7);
    const double base_lr = tensor.option(8);
    const double final_lr_2 = final_lr * lr / base_lr;
    const double gamma = tensor.option(9);
    const double lower = final_lr_2 * (1.0 - 1.0 / (gamma * step + 1.0));
    const double upper = final_lr_2 * (1.0 + 1.0 / (gamma * step));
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
    const double weight_decay = tensor.option(10);
    const double gain = 1.0 - beta1;
    const double square_gain = 1.0 - beta2;
    const double eps = tensor.option(11);
    k.grad_factor = float(grad_factor);
    k.weight_decay = float(weight_decay);
    k.has_weight_decay = weight_decay != 0.0;
    k.beta1 = float(beta1);
    k.gain = float(gain);
    k.beta2 = float(beta2);
    k.square_gain = float(square_gain);
    k.eps = float(eps);
    k.step_size = float(step_size);
    k.lower = float(lower);
    k.upper = float(upper);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats param = x[0];
    const Floats g = select(k.has_weight_decay, scaled_grad + k.weight_decay * param, scaled_grad);
    const Floats exp_avg = x[2];
    const Floats new_exp_avg = k.beta1 * exp_avg + k.gain * g;
    const Floats exp_avg_sq = x[3];
    const Floats new_exp_avg_sq = k.beta2 * exp_avg_sq + k.square_gain * g * g;
    const Floats max_exp_avg_sq = x[4];
    const Floats new_max_exp_avg_sq = select((new_exp_avg_sq < max_exp_avg_sq) || (max_exp_avg_sq != max_exp_avg_sq), max_exp_avg_sq, new_exp_avg_sq);
    const Floats shared = k.step_size / (root(new_max_exp_avg_sq) + k.eps);
    const Floats shared_2 = select((k.lower < shared) || (shared != shared), shared, splat(k.lower));
    const Floats new_param = param - new_exp_avg * select((shared_2 < k.upper) || (shared_2 != shared_2), shared_2, splat(k.upper));
    const Floats update = new_param - param;
    x[0] = new_param;
    x[2] = new_exp_avg;
    x[3] = new_exp_avg_sq;
    x[4] = new_max_exp_avg_sq;
    terms[0] = new_param * new_param;
    terms[1] = update * update;
  }
};

}  // namespace fusedopt
