// Generated from fusedopt.optim.adabelief.AdabeliefRule by `make generate`. Do not edit.
#pragma once

#include "core/stage.h"

namespace fusedopt {

struct AdabeliefStage0 : StageDefaults {
  static constexpr const char* kId = "adabelief_0_6375f0ffcbbd";
  static constexpr unsigned kReads = 0b1111;  // param, grad, exp_avg, exp_avg_var
  static constexpr unsigned kWrites = 0b1101;  // param, exp_avg, exp_avg_var
  static constexpr unsigned kHoldsSigned = 0b100;  // exp_avg
  static constexpr unsigned kHoldsSquares = 0b1000;  // exp_avg_var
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
    float inverse_root;
    float shrink;
    float step_size;
    bool adapts;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double beta2 = tensor.option(4);
    const double step = tensor.step();
    const double correction = 1.0 - powi(beta2, step);
    const double longest = 2.0 / (1.0 - beta2) - 1.0;
    const double length = longest - 2.0 * step * powi(beta2, step) / correction;
    const double variance_ratio = (length - 4.0) * (length - 2.0) * longest / ((longest - 4.0) * (longest - 2.0) * length);
    const double rectification = root(variance_ratio * correction);
    const double rectify = tensor.option(5);
    const bool adapts = (!(rectify != 0.0)) || (5.0 <= length);
    const double degenerated_to_sgd = tensor.option(6);
    const double early_gain = select(degenerated_to_sgd != 0.0, 1.0, 0.0);
    const double gain = select(rectify != 0.0, select(adapts, rectification, early_gain), 1.0);
    const double lr = tensor.option(7);
    const double beta1 = tensor.option(8);
    const double step_size = lr / (1.0 - powi(beta1, step)) * gain;
    const double weight_decouple = tensor.option(9);
    const double fixed_decay = tensor.option(10);
    const double weight_decay = tensor.option(11);
    const double shrink = select(weight_decouple != 0.0, 1.0 - select(fixed_decay != 0.0, 1.0, lr) * weight_decay, 1.0);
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
    const double weight_decay_2 = select(weight_decouple != 0.0, 0.0, weight_decay);
    const double gain_2 = 1.0 - beta1;
    const double square_gain = 1.0 - beta2;
    const double eps = tensor.option(12);
    const double correction_2 = select(rectify != 0.0, 1.0, 1.0 - powi(beta2, step));
    const double inverse_root = 1.0 / root(correction_2);
    k.grad_factor = float(grad_factor);
    k.weight_decay = float(weight_decay_2);
    k.has_weight_decay = weight_decay_2 != 0.0;
    k.beta1 = float(beta1);
    k.gain = float(gain_2);
    k.beta2 = float(beta2);
    k.square_gain = float(square_gain);
    k.eps = float(eps);
    k.inverse_root = float(inverse_root);
    k.shrink = float(shrink);
    k.step_size = float(step_size);
    k.adapts = adapts;
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats param = x[0];
    const Floats g = select(k.has_weight_decay, scaled_grad + k.weight_decay * param, scaled_grad);
    const Floats exp_avg = x[2];
    const Floats new_exp_avg = k.beta1 * exp_avg + k.gain * g;
    const Floats exp_avg_var = x[3];
    const Floats sample = g - new_exp_avg;
    const Floats new_exp_avg_var = k.beta2 * exp_avg_var + k.square_gain * sample * sample + k.eps;
    const Floats rms = root(new_exp_avg_var) * k.inverse_root + k.eps;
    const Floats new_param = k.shrink * param - k.step_size * new_exp_avg / select(k.adapts, rms, splat(float(1.0)));
    x[0] = new_param;
    x[2] = new_exp_avg;
    x[3] = new_exp_avg_var;
  }
};

struct AdabeliefAmsgradStage0 : StageDefaults {
  static constexpr const char* kId = "adabelief_amsgrad_0_65f6447430e5";
  static constexpr unsigned kReads = 0b11111;  // param, grad, exp_avg, exp_avg_var, max_exp_avg_var
  static constexpr unsigned kWrites = 0b11101;  // param, exp_avg, exp_avg_var, max_exp_avg_var
  static constexpr unsigned kHoldsSquares = 0b10000;  // max_exp_avg_var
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
    bool has_rectify;
    float inverse_root;
    float shrink;
    float step_size;
    bool adapts;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double beta2 = tensor.option(4);
    const double step = tensor.step();
    const double correction = 1.0 - powi(beta2, step);
    const double longest = 2.0 / (1.0 - beta2) - 1.0;
    const double length = longest - 2.0 * step * powi(beta2, step) / correction;
    const double variance_ratio = (length - 4.0) * (length - 2.0) * longest / ((longest - 4.0) * (longest - 2.0) * length);
    const double rectification = root(variance_ratio * correction);
    const double rectify = tensor.option(5);
    const bool adapts = (!(rectify != 0.0)) || (5.0 <= length);
    const double degenerated_to_sgd = tensor.option(6);
    const double early_gain = select(degenerated_to_sgd != 0.0, 1.0, 0.0);
    const double gain = select(rectify != 0.0, select(adapts, rectification, early_gain), 1.0);
    const double lr = tensor.option(7);
    const double beta1 = tensor.option(8);
    const double step_size = lr / (1.0 - powi(beta1, step)) * gain;
    const double weight_decouple = tensor.option(9);
    const double fixed_decay = tensor.option(10);
    const double weight_decay = tensor.option(11);
    const double shrink = select(weight_decouple != 0.0, 1.0 - select(fixed_decay != 0.0, 1.0, lr) * weight_decay, 1.0);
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
    const double weight_decay_2 = select(weight_decouple != 0.0, 0.0, weight_decay);
    const double gain_2 = 1.0 - beta1;
    const double square_gain = 1.0 - beta2;
    const double eps = tensor.option(12);
    const double correction_2 = select(rectify != 0.0, 1.0, 1.0 - powi(beta2, step));
    const double inverse_root = 1.0 / root(correction_2);
    k.grad_factor = float(grad_factor);
    k.weight_decay = float(weight_decay_2);
    k.has_weight_decay = weight_decay_2 != 0.0;
    k.beta1 = float(beta1);
    k.gain = float(gain_2);
    k.beta2 = float(beta2);
    k.square_gain = float(square_gain);
    k.eps = float(eps);
    k.has_rectify = rectify != 0.0;
    k.inverse_root = float(inverse_root);
    k.shrink = float(shrink);
    k.step_size = float(step_size);
    k.adapts = adapts;
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats param = x[0];
    const Floats g = select(k.has_weight_decay, scaled_grad + k.weight_decay * param, scaled_grad);
    const Floats exp_avg = x[2];
    const Floats new_exp_avg = k.beta1 * exp_avg + k.gain * g;
    const Floats exp_avg_var = x[3];
    const Floats sample = g - new_exp_avg;
    const Floats new_exp_avg_var = k.beta2 * exp_avg_var + k.square_gain * sample * sample + k.eps;
    const Floats max_exp_avg_var = x[4];
    const Floats new_max_exp_avg_var = select((new_exp_avg_var < max_exp_avg_var) || (max_exp_avg_var != max_exp_avg_var), max_exp_avg_var, new_exp_avg_var);
    const Floats s = select(k.has_rectify, new_exp_avg_var, new_max_exp_avg_var);
    const Floats rms = root(s) * k.inverse_root + k.eps;
    const Floats new_param = k.shrink * param - k.step_size * new_exp_avg / select(k.adapts, rms, splat(float(1.0)));
    x[0] = new_param;
    x[2] = new_exp_avg;
    x[3] = new_exp_avg_var;
    x[4] = new_max_exp_avg_var;
  }
};

struct AdabeliefWithNormsStage0 : StageDefaults {
  static constexpr const char* kId = "adabelief_with_norms_0_95da7919c03e";
  static constexpr unsigned kReads = 0b1111;  // param, grad, exp_avg, exp_avg_var
  static constexpr unsigned kWrites = 0b1101;  // param, exp_avg, exp_avg_var
  static constexpr unsigned kHoldsSigned = 0b100;  // exp_avg
  static constexpr unsigned kHoldsSquares = 0b1000;  // exp_avg_var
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
    float inverse_root;
    float shrink;
    float step_size;
    bool adapts;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double beta2 = tensor.option(4);
    const double step = tensor.step();
    const double correction = 1.0 - powi(beta2, step);
    const double longest = 2.0 / (1.0 - beta2) - 1.0;
    const double length = longest - 2.0 * step * powi(beta2, step) / correction;
    const double variance_ratio = (length - 4.0) * (length - 2.0) * longest / ((longest - 4.0) * (longest - 2.0) * length);
    const double rectification = root(variance_ratio * correction);
    const double rectify = tensor.option(5);
    const bool adapts = (!(rectify != 0.0)) || (5.0 <= length);
    const double degenerated_to_sgd = tensor.option(6);
    const double early_gain = select(degenerated_to_sgd != 0.0, 1.0, 0.0);
    const double gain = select(rectify != 0.0, select(adapts, rectification, early_gain), 1.0);
    const double lr = tensor.option(7);
    const double beta1 = tensor.option(8);
    const double step_size = lr / (1.0 - powi(beta1, step)) * gain;
    const double weight_decouple = tensor.option(9);
    const double fixed_decay = tensor.option(10);
    const double weight_decay = tensor.option(11);
    const double shrink = select(weight_decouple != 0.0, 1.0 - select(fixed_decay != 0.0, 1.0, lr) * weight_decay, 1.0);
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
    const double weight_decay_2 = select(weight_decouple != 0.0, 0.0, weight_decay);
    const double gain_2 = 1.0 - beta1;
    const double square_gain = 1.0 - beta2;
    const double eps = tensor.option(12);
    const double correction_2 = select(rectify != 0.0, 1.0, 1.0 - powi(beta2, step));
    const double inverse_root = 1.0 / root(correction_2);
    k.grad_factor = float(grad_factor);
    k.weight_decay = float(weight_decay_2);
    k.has_weight_decay = weight_decay_2 != 0.0;
    k.beta1 = float(beta1);
    k.gain = float(gain_2);
    k.beta2 = float(beta2);
    k.square_gain = float(square_gain);
    k.eps = float(eps);
    k.inverse_root = float(inverse_root);
    k.shrink = float(shrink);
    k.step_size = float(step_size);
    k.adapts = adapts;
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats param = x[0];
    const Floats g = select(k.has_weight_decay, scaled_grad + k.weight_decay * param, scaled_grad);
    const Floats exp_avg = x[2];
    const Floats new_exp_avg = k.beta1 * exp_avg + k.gain * g;
    const Floats exp_avg_var = x[3];
    const Floats sample = g - new_exp_avg;
    const Floats new_exp_avg_var = k.beta2 * exp_avg_var + k.square_gain * sample * sample + k.eps;
    const Floats rms = root(new_exp_avg_var) * k.inverse_root + k.eps;
    const Floats new_param = k.shrink * param - k.step_size * new_exp_avg / select(k.adapts, rms, splat(float(1.0)));
    const Floats update = new_param - param;
    x[0] = new_param;
    x[2] = new_exp_avg;
    x[3] = new_exp_avg_var;
    terms[0] = new_param * new_param;
    terms[1] = update * update;
  }
};

struct AdabeliefAmsgradWithNormsStage0 : StageDefaults {
  static constexpr const char* kId = "adabelief_amsgrad_with_norms_0_c3b7325c56fa";
  static constexpr unsigned kReads = 0b11111;  // param, grad, exp_avg, exp_avg_var, max_exp_avg_var
  static constexpr unsigned kWrites = 0b11101;  // param, exp_avg, exp_avg_var, max_exp_avg_var
  static constexpr unsigned kHoldsSquares = 0b10000;  // max_exp_avg_var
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
    bool has_rectify;
    float inverse_root;
    float shrink;
    float step_size;
    bool adapts;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double beta2 = tensor.option(4);
    const double step = tensor.step();
    const double correction = 1.0 - powi(beta2, step);
    const double longest = 2.0 / (1.0 - beta2) - 1.0;
    const double length = longest - 2.0 * step * powi(beta2, step) / correction;
    const double variance_ratio = (length - 4.0) * (length - 2.0) * longest / ((longest - 4.0) * (longest - 2.0) * length);
    const double rectification = root(variance_ratio * correction);
    const double rectify = tensor.option(5);
    const bool adapts = (!(rectify != 0.0)) || (5.0 <= length);
    const double degenerated_to_sgd = tensor.option(6);
    const double early_gain = select(degenerated_to_sgd != 0.0, 1.0, 0.0);
    const double gain = select(rectify != 0.0, select(adapts, rectification, early_gain), 1.0);
    const double lr = tensor.option(7);
    const double beta1 = tensor.option(8);
    const double step_size = lr / (1.0 - powi(beta1, step)) * gain;
    const double weight_decouple = tensor.option(9);
    const double fixed_decay = tensor.option(10);
    const double weight_decay = tensor.option(11);
    const double shrink = select(weight_decouple != 0.0, 1.0 - select(fixed_decay != 0.0, 1.0, lr) * weight_decay, 1.0);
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
    const double weight_decay_2 = select(weight_decouple != 0.0, 0.0, weight_decay);
    const double gain_2 = 1.0 - beta1;
    const double square_gain = 1.0 - beta2;
    const double eps = tensor.option(12);
    const double correction_2 = select(rectify != 0.0, 1.0, 1.0 - powi(beta2, step));
    const double inverse_root = 1.0 / root(correction_2);
    k.grad_factor = float(grad_factor);
    k.weight_decay = float(weight_decay_2);
    k.has_weight_decay = weight_decay_2 != 0.0;
    k.beta1 = float(beta1);
    k.gain = float(gain_2);
    k.beta2 = float(beta2);
    k.square_gain = float(square_gain);
    k.eps = float(eps);
    k.has_rectify = rectify != 0.0;
    k.inverse_root = float(inverse_root);
    k.shrink = float(shrink);
    k.step_size = float(step_size);
    k.adapts = adapts;
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats param = x[0];
    const Floats g = select(k.has_weight_decay, scaled_grad + k.weight_decay * param, scaled_grad);
    const Floats exp_avg = x[2];
    const Floats new_exp_avg = k.beta1 * exp_avg + k.gain * g;
    const Floats exp_avg_var = x[3];
    const Floats sample = g - new_exp_avg;
    const Floats new_exp_avg_var = k.beta2 * exp_avg_var + k.square_gain * sample * sample + k.eps;
    const Floats max_exp_avg_var = x[4];
    const Floats new_max_exp_avg_var = select((new_exp_avg_var < max_exp_avg_var) || (max_exp_avg_var != max_exp_avg_var), max_exp_avg_var, new_exp_avg_var);
    const Floats s = select(k.has_rectify, new_exp_avg_var, new_max_exp_avg_var);
    const Floats rms = root(s) * k.inverse_root + k.eps;
    const Floats new_param = k.shrink * param - k.step_size * new_exp_avg / select(k.adapts, rms, splat(float(1.0)));
    const Floats update = new_param - param;
    x[0] = new_param;
    x[2] = new_exp_avg;
    x[3] = new_exp_avg_var;
    x[4] = new_max_exp_avg_var;
    terms[0] = new_param * new_param;
    terms[1] = update * update;
  }
};

}  // namespace fusedopt
