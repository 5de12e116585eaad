// Generated from fusedopt.optim.adan.AdanRule by `make generate`. Do not edit.
#pragma once

#include "core/stage.h"

namespace fusedopt {

struct AdanStage0 : StageDefaults {
  static constexpr const char* kId = "adan_0_3f9a26fff02e";
  static constexpr unsigned kReads = 0b111111;  // param, grad, exp_avg, exp_avg_sq, exp_avg_diff, neg_pre_grad
  static constexpr unsigned kWrites = 0b111101;  // param, exp_avg, exp_avg_sq, exp_avg_diff, neg_pre_grad
  static constexpr unsigned kHoldsSigned = 0b110000;  // exp_avg_diff, neg_pre_grad
  static constexpr unsigned kHoldsSquares = 0b1000;  // exp_avg_sq
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 6;

  struct Coefficients {
    float grad_factor;
    bool first_step;
    float beta1;
    float gain;
    float beta2;
    float gain_2;
    float beta3;
    float square_gain;
    float inverse_root;
    float eps;
    float step_size;
    float diff_step_size;
    float shrink_before;
    float shrink_after;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double step = tensor.step();
    const bool first_step = step == 1.0;
    const double lr = tensor.option(4);
    const double beta1 = tensor.option(5);
    const double step_size = lr / (1.0 - powi(beta1, step));
    const double beta2 = tensor.option(6);
    const double diff_step_size = lr * beta2 / (1.0 - powi(beta2, step));
    const double no_prox = tensor.option(7);
    const double weight_decay = tensor.option(8);
    const double shrink_before = select(no_prox != 0.0, 1.0 - lr * weight_decay, 1.0);
    const double shrink_after = select(no_prox != 0.0, 1.0, 1.0 / (1.0 + lr * weight_decay));
    const double max_grad_norm = tensor.option(1);
    const double grad_norm = tensor.grad_norm();
    const double eps = tensor.option(9);
    const double shared = max_grad_norm / (grad_norm + eps);
    const double clip = select(max_grad_norm != 0.0, select((shared < 1.0) || (shared != shared), shared, 1.0), 1.0);
    const double tensor_grad_norm = tensor.tensor_grad_norm();
    const double max_tensor_grad_norm = tensor.option(3);
    const double padded_norm = tensor_grad_norm + 1e-06;
    const double own_clip = select(padded_norm <= max_tensor_grad_norm, 1.0, max_tensor_grad_norm / padded_norm);
    const double clip_2 = select(max_tensor_grad_norm != 0.0, select((own_clip < clip) || (own_clip != own_clip), own_clip, clip), clip);
    const double maximize = tensor.option(2);
    const double grad_scale = tensor.option(0);
    const double grad_factor = select(maximize != 0.0, clip_2 * -1.0, clip_2) / grad_scale;
    const double gain = 1.0 - beta1;
    const double gain_2 = 1.0 - beta2;
    const double beta3 = tensor.option(10);
    const double square_gain = 1.0 - beta3;
    const double correction = 1.0 - powi(beta3, step);
    const double inverse_root = 1.0 / root(correction);
    k.grad_factor = float(grad_factor);
    k.first_step = first_step;
    k.beta1 = float(beta1);
    k.gain = float(gain);
    k.beta2 = float(beta2);
    k.gain_2 = float(gain_2);
    k.beta3 = float(beta3);
    k.square_gain = float(square_gain);
    k.inverse_root = float(inverse_root);
    k.eps = float(eps);
    k.step_size = float(step_size);
    k.diff_step_size = float(diff_step_size);
    k.shrink_before = float(shrink_before);
    k.shrink_after = float(shrink_after);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats neg_pre_grad = x[5];
    const Floats diff = select(k.first_step, splat(float(0.0)), scaled_grad + neg_pre_grad);
    const Floats exp_avg = x[2];
    const Floats new_exp_avg = k.beta1 * exp_avg + k.gain * scaled_grad;
    const Floats exp_avg_diff = x[4];
    const Floats new_exp_avg_diff = k.beta2 * exp_avg_diff + k.gain_2 * diff;
    const Floats exp_avg_sq = x[3];
    const Floats sample = scaled_grad + k.beta2 * diff;
    const Floats new_exp_avg_sq = k.beta3 * exp_avg_sq + k.square_gain * sample * sample;
    const Floats new_neg_pre_grad = scaled_grad * float(-1.0);
    const Floats rms = root(new_exp_avg_sq) * k.inverse_root + k.eps;
    const Floats change = (k.step_size * new_exp_avg + k.diff_step_size * new_exp_avg_diff) / rms;
    const Floats param = x[0];
    const Floats new_param = (k.shrink_before * param - change) * k.shrink_after;
    x[0] = new_param;
    x[2] = new_exp_avg;
    x[3] = new_exp_avg_sq;
    x[4] = new_exp_avg_diff;
    x[5] = new_neg_pre_grad;
  }
};

struct AdanWithNormsStage0 : StageDefaults {
  static constexpr const char* kId = "adan_with_norms_0_3411c63c9bc1";
  static constexpr unsigned kReads = 0b111111;  // param, grad, exp_avg, exp_avg_sq, exp_avg_diff, neg_pre_grad
  static constexpr unsigned kWrites = 0b111101;  // param, exp_avg, exp_avg_sq, exp_avg_diff, neg_pre_grad
  static constexpr unsigned kHoldsSigned = 0b110000;  // exp_avg_diff, neg_pre_grad
  static constexpr unsigned kHoldsSquares = 0b1000;  // exp_avg_sq
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 6;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 2;

  struct Coefficients {
    float grad_factor;
    bool first_step;
    float beta1;
    float gain;
    float beta2;
    float gain_2;
    float beta3;
    float square_gain;
    float inverse_root;
    float eps;
    float step_size;
    float diff_step_size;
    float shrink_before;
    float shrink_after;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double step = tensor.step();
    const bool first_step = step == 1.0;
    const double lr = tensor.option(4);
    const double beta1 = tensor.option(5);
    const double step_size = lr / (1.0 - powi(beta1, step));
    const double beta2 = tensor.option(6);
    const double diff_step_size = lr * beta2 / (1.0 - powi(beta2, step));
    const double no_prox = tensor.option(7);
    const double weight_decay = tensor.option(8);
    const double shrink_before = select(no_prox != 0.0, 1.0 - lr * weight_decay, 1.0);
    const double shrink_after = select(no_prox != 0.0, 1.0, 1.0 / (1.0 + lr * weight_decay));
    const double max_grad_norm = tensor.option(1);
    const double grad_norm = tensor.grad_norm();
    const double eps = tensor.option(9);
    const double shared = max_grad_norm / (grad_norm + eps);
    const double clip = select(max_grad_norm != 0.0, select((shared < 1.0) || (shared != shared), shared, 1.0), 1.0);
    const double tensor_grad_norm = tensor.tensor_grad_norm();
    const double max_tensor_grad_norm = tensor.option(3);
    const double padded_norm = tensor_grad_norm + 1e-06;
    const double own_clip = select(padded_norm <= max_tensor_grad_norm, 1.0, max_tensor_grad_norm / padded_norm);
    const double clip_2 = select(max_tensor_grad_norm != 0.0, select((own_clip < clip) || (own_clip != own_clip), own_clip, clip), clip);
    const double maximize = tensor.option(2);
    const double grad_scale = tensor.option(0);
    const double grad_factor = select(maximize != 0.0, clip_2 * -1.0, clip_2) / grad_scale;
    const double gain = 1.0 - beta1;
    const double gain_2 = 1.0 - beta2;
    const double beta3 = tensor.option(10);
    const double square_gain = 1.0 - beta3;
    const double correction = 1.0 - powi(beta3, step);
    const double inverse_root = 1.0 / root(correction);
    k.grad_factor = float(grad_factor);
    k.first_step = first_step;
    k.beta1 = float(beta1);
    k.gain = float(gain);
    k.beta2 = float(beta2);
    k.gain_2 = float(gain_2);
    k.beta3 = float(beta3);
    k.square_gain = float(square_gain);
    k.inverse_root = float(inverse_root);
    k.eps = float(eps);
    k.step_size = float(step_size);
    k.diff_step_size = float(diff_step_size);
    k.shrink_before = float(shrink_before);
    k.shrink_after = float(shrink_after);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats neg_pre_grad = x[5];
    const Floats diff = select(k.first_step, splat(float(0.0)), scaled_grad + neg_pre_grad);
    const Floats exp_avg = x[2];
    const Floats new_exp_avg = k.beta1 * exp_avg + k.gain * scaled_grad;
    const Floats exp_avg_diff = x[4];
    const Floats new_exp_avg_diff = k.beta2 * exp_avg_diff + k.gain_2 * diff;
    const Floats exp_avg_sq = x[3];
    const Floats sample = scaled_grad + k.beta2 * diff;
    const Floats new_exp_avg_sq = k.beta3 * exp_avg_sq + k.square_gain * sample * sample;
    const Floats new_neg_pre_grad = scaled_grad * float(-1.0);
    const Floats rms = root(new_exp_avg_sq) * k.inverse_root + k.eps;
    const Floats change = (k.step_size * new_exp_avg + k.diff_step_size * new_exp_avg_diff) / rms;
    const Floats param = x[0];
    const Floats new_param = (k.shrink_before * param - change) * k.shrink_after;
    const Floats update = new_param - param;
    x[0] = new_param;
    x[2] = new_exp_avg;
    x[3] = new_exp_avg_sq;
    x[4] = new_exp_avg_diff;
    x[5] = new_neg_pre_grad;
    terms[0] = new_param * new_param;
    terms[1] = update * update;
  }
};

}  // namespace fusedopt
