// Generated from fusedopt.optim.stable_adamw.StableAdamwRule by `make generate`. Do not edit.
#pragma once

#include "core/stage.h"

namespace fusedopt {

struct StableAdamwStage0 : StageDefaults {
  static constexpr const char* kId = "stable_adamw_0_5f8dc879d50b";
  static constexpr unsigned kReads = 0b1010;  // grad, exp_avg_sq
  static constexpr unsigned kHoldsSigned = 0b100;  // exp_avg
  static constexpr unsigned kHoldsSquares = 0b1000;  // exp_avg_sq
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 4;
  static constexpr int kFirstLength = 2;
  static constexpr int kSums = 1;
  static constexpr int kTerms = 1;

  struct Coefficients {
    float grad_factor;
    float beta2;
    float square_gain;
    float factor;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double step = tensor.step();
    const double beta2 = tensor.option(5);
    const double beta2_2 = 1.0 - (1.0 - beta2) / (1.0 - powi(beta2, step));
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
    const double square_gain = 1.0 - beta2_2;
    const double eps = tensor.option(6);
    k.grad_factor = float(grad_factor);
    k.beta2 = float(beta2_2);
    k.square_gain = float(square_gain);
    k.factor = float(eps * eps);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats exp_avg_sq = x[3];
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats v = k.beta2 * exp_avg_sq + k.square_gain * scaled_grad * scaled_grad;
    terms[0] = scaled_grad * scaled_grad / select((k.factor < v) || (v != v), v, splat(k.factor));
  }
};

struct StableAdamwStage1 : StageDefaults {
  static constexpr const char* kId = "stable_adamw_1_5f8dc879d50b";
  static constexpr unsigned kReads = 0b1111;  // param, grad, exp_avg, exp_avg_sq
  static constexpr unsigned kWrites = 0b1101;  // param, exp_avg, exp_avg_sq
  static constexpr unsigned kHoldsSigned = 0b100;  // exp_avg
  static constexpr unsigned kHoldsSquares = 0b1000;  // exp_avg_sq
  static constexpr int kSlots = 4;
  static constexpr int kFirstLength = 2;

  struct Coefficients {
    float grad_factor;
    float beta1;
    float gain;
    float beta2;
    float square_gain;
    float shrink;
    float lr;
    float eps;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double beta1 = tensor.option(4);
    const double step = tensor.step();
    const double beta1_2 = 1.0 - (1.0 - beta1) / (1.0 - powi(beta1, step));
    const double beta2 = tensor.option(5);
    const double beta2_2 = 1.0 - (1.0 - beta2) / (1.0 - powi(beta2, step));
    const double max_grad_norm = tensor.option(1);
    const double grad_norm = tensor.grad_norm();
    const double tensor_grad_norm = tensor.tensor_grad_norm();
    const double max_tensor_grad_norm = tensor.option(3);
    const double maximize = tensor.option(2);
    const double grad_scale = tensor.option(0);
    const double eps = tensor.option(6);
    const double tensor_length = tensor.length(kFirstLength + 0);
    const double value = tensor.sum(0);
    const double surprise = value / tensor_length;
    const double lr = tensor.option(7);
    const double shared = root(surprise);
    const double lr_2 = lr / select((1.0 < shared) || (shared != shared), shared, 1.0);
    const double decouple_lr = tensor.option(8);
    const double max_lr = tensor.option(9);
    const double weight_decay = tensor.option(10);
    const double shrink = 1.0 - select(decouple_lr != 0.0, lr_2 / max_lr, lr_2) * weight_decay;
    const double padded_norm = grad_norm + 1e-06;
    const double clip = select(max_grad_norm != 0.0, select(padded_norm <= max_grad_norm, 1.0, max_grad_norm / padded_norm), 1.0);
    const double padded_norm_2 = tensor_grad_norm + 1e-06;
    const double own_clip = select(padded_norm_2 <= max_tensor_grad_norm, 1.0, max_tensor_grad_norm / padded_norm_2);
    const double clip_2 = select(max_tensor_grad_norm != 0.0, select((own_clip < clip) || (own_clip != own_clip), own_clip, clip), clip);
    const double grad_factor = select(maximize != 0.0, clip_2 * -1.0, clip_2) / grad_scale;
    const double gain = 1.0 - beta1_2;
    const double square_gain = 1.0 - beta2_2;
    k.grad_factor = float(grad_factor);
    k.beta1 = float(beta1_2);
    k.gain = float(gain);
    k.beta2 = float(beta2_2);
    k.square_gain = float(square_gain);
    k.shrink = float(shrink);
    k.lr = float(lr_2);
    k.eps = float(eps);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats exp_avg = x[2];
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats new_exp_avg = k.beta1 * exp_avg + k.gain * scaled_grad;
    const Floats exp_avg_sq = x[3];
    const Floats new_exp_avg_sq = k.beta2 * exp_avg_sq + k.square_gain * scaled_grad * scaled_grad;
    const Floats param = x[0];
    const Floats new_param = k.shrink * param - k.lr * new_exp_avg / (root(new_exp_avg_sq) + k.eps);
    x[0] = new_param;
    x[2] = new_exp_avg;
    x[3] = new_exp_avg_sq;
  }
};

struct StableAdamwWithNormsStage1 : StageDefaults {
  static constexpr const char* kId = "stable_adamw_with_norms_1_1ba529fe6c8f";
  static constexpr unsigned kReads = 0b1111;  // param, grad, exp_avg, exp_avg_sq
  static constexpr unsigned kWrites = 0b1101;  // param, exp_avg, exp_avg_sq
  static constexpr unsigned kHoldsSigned = 0b100;  // exp_avg
  static constexpr unsigned kHoldsSquares = 0b1000;  // exp_avg_sq
  static constexpr int kSlots = 4;
  static constexpr int kFirstLength = 2;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
    float grad_factor;
    float beta1;
    float gain;
    float beta2;
    float square_gain;
    float shrink;
    float lr;
    float eps;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double beta1 = tensor.option(4);
    const double step = tensor.step();
    const double beta1_2 = 1.0 - (1.0 - beta1) / (1.0 - powi(beta1, step));
    const double beta2 = tensor.option(5);
    const double beta2_2 = 1.0 - (1.0 - beta2) / (1.0 - powi(beta2, step));
    const double max_grad_norm = tensor.option(1);
    const double grad_norm = tensor.grad_norm();
    const double tensor_grad_norm = tensor.tensor_grad_norm();
    const double max_tensor_grad_norm = tensor.option(3);
    const double maximize = tensor.option(2);
    const double grad_scale = tensor.option(0);
    const double eps = tensor.option(6);
    const double tensor_length = tensor.length(kFirstLength + 0);
    const double value = tensor.sum(0);
    const double surprise = value / tensor_length;
    const double lr = tensor.option(7);
    const double shared = root(surprise);
    const double lr_2 = lr / select((1.0 < shared) || (shared != shared), shared, 1.0);
    const double decouple_lr = tensor.option(8);
    const double max_lr = tensor.option(9);
    const double weight_decay = tensor.option(10);
    const double shrink = 1.0 - select(decouple_lr != 0.0, lr_2 / max_lr, lr_2) * weight_decay;
    const double padded_norm = grad_norm + 1e-06;
    const double clip = select(max_grad_norm != 0.0, select(padded_norm <= max_grad_norm, 1.0, max_grad_norm / padded_norm), 1.0);
    const double padded_norm_2 = tensor_grad_norm + 1e-06;
    const double own_clip = select(padded_norm_2 <= max_tensor_grad_norm, 1.0, max_tensor_grad_norm / padded_norm_2);
    const double clip_2 = select(max_tensor_grad_norm != 0.0, select((own_clip < clip) || (own_clip != own_clip), own_clip, clip), clip);
    const double grad_factor = select(maximize != 0.0, clip_2 * -1.0, clip_2) / grad_scale;
    const double gain = 1.0 - beta1_2;
    const double square_gain = 1.0 - beta2_2;
    k.grad_factor = float(grad_factor);
    k.beta1 = float(beta1_2);
    k.gain = float(gain);
    k.beta2 = float(beta2_2);
    k.square_gain = float(square_gain);
    k.shrink = float(shrink);
    k.lr = float(lr_2);
    k.eps = float(eps);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats exp_avg = x[2];
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats new_exp_avg = k.beta1 * exp_avg + k.gain * scaled_grad;
    const Floats exp_avg_sq = x[3];
    const Floats new_exp_avg_sq = k.beta2 * exp_avg_sq + k.square_gain * scaled_grad * scaled_grad;
    const Floats param = x[0];
    const Floats new_param = k.shrink * param - k.lr * new_exp_avg / (root(new_exp_avg_sq) + k.eps);
    const Floats update = new_param - param;
    x[0] = new_param;
    x[2] = new_exp_avg;
    x[3] = new_exp_avg_sq;
    terms[0] = new_param * new_param;
    terms[1] = update * update;
  }
};

}  // namespace fusedopt
