// Generated from fusedopt.optim.novograd.NovogradRule by `make generate`. Do not edit.
#pragma once

#include "core/stage.h"

namespace fusedopt {

struct NovogradStage0 : StageDefaults {
  static constexpr const char* kId = "novograd_0_595ace69f810";
  static constexpr unsigned kReads = 0b10;  // grad
  static constexpr unsigned kHoldsSigned = 0b100;  // exp_avg
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 3;
  static constexpr int kFirstScalar = 1;
  static constexpr int kSums = 1;
  static constexpr int kTerms = 1;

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
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    terms[0] = scaled_grad * scaled_grad;
  }
};

struct NovogradStage1 : StageDefaults {
  static constexpr const char* kId = "novograd_1_595ace69f810";
  static constexpr unsigned kReads = 0b111;  // param, grad, exp_avg
  static constexpr unsigned kWrites = 0b101;  // param, exp_avg
  static constexpr unsigned kHoldsSigned = 0b100;  // exp_avg
  static constexpr int kSlots = 3;
  static constexpr int kFirstScalar = 1;

  struct Coefficients {
    float grad_factor;
    float normalise;
    float weight_decay;
    bool has_weight_decay;
    bool has_reg_inside_moment;
    float beta1;
    float gain;
    float shrink;
    float step_size;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double max_grad_norm = tensor.option(1);
    const double grad_norm = tensor.grad_norm();
    const double tensor_grad_norm = tensor.tensor_grad_norm();
    const double max_tensor_grad_norm = tensor.option(3);
    const double maximize = tensor.option(2);
    const double grad_scale = tensor.option(0);
    const double sample = tensor.sum(0);
    const double exp_avg_sq = tensor.scalar(kFirstScalar + 0);
    const double init_zero = tensor.option(4);
    const double step = tensor.step();
    const double restart_at_zero = tensor.option(5);
    const bool starts = ((!(init_zero != 0.0)) && (step == 1.0)) || ((restart_at_zero != 0.0) && (exp_avg_sq == 0.0));
    const double beta2 = tensor.option(6);
    const double gain = 1.0 - beta2;
    const double new_exp_avg_sq = select(starts, sample, beta2 * exp_avg_sq + gain * sample);
    const double max_exp_avg_sq = tensor.scalar(kFirstScalar + 1);
    const double new_max_exp_avg_sq = select((new_exp_avg_sq < max_exp_avg_sq) || (max_exp_avg_sq != max_exp_avg_sq), max_exp_avg_sq, new_exp_avg_sq);
    const double beta1 = tensor.option(7);
    const double bias_correction = tensor.option(8);
    const double c1 = select(bias_correction != 0.0, 1.0 - powi(beta1, step), 1.0);
    const double c2 = select(bias_correction != 0.0, 1.0 - powi(beta2, step), 1.0);
    const double amsgrad = tensor.option(9);
    const double average = select(amsgrad != 0.0, new_max_exp_avg_sq, new_exp_avg_sq);
    const double eps = tensor.option(10);
    const double inverse_root = 1.0 / root(c2);
    const double normalise = 1.0 / (root(average) * inverse_root + eps);
    const double lr = tensor.option(11);
    const double reg_inside_moment = tensor.option(12);
    const double step_size = lr / c1 * select(reg_inside_moment != 0.0, 1.0, normalise);
    const double grad_averaging = tensor.option(13);
    const double gain_2 = select(grad_averaging != 0.0, 1.0 - beta1, 1.0);
    const double weight_decay = tensor.option(14);
    const double shrink = select(reg_inside_moment != 0.0, 1.0, 1.0 - lr * weight_decay);
    const double padded_norm = grad_norm + 1e-06;
    const double clip = select(max_grad_norm != 0.0, select(padded_norm <= max_grad_norm, 1.0, max_grad_norm / padded_norm), 1.0);
    const double padded_norm_2 = tensor_grad_norm + 1e-06;
    const double own_clip = select(padded_norm_2 <= max_tensor_grad_norm, 1.0, max_tensor_grad_norm / padded_norm_2);
    const double clip_2 = select(max_tensor_grad_norm != 0.0, select((own_clip < clip) || (own_clip != own_clip), own_clip, clip), clip);
    const double grad_factor = select(maximize != 0.0, clip_2 * -1.0, clip_2) / grad_scale;
    k.grad_factor = float(grad_factor);
    k.normalise = float(normalise);
    k.weight_decay = float(weight_decay);
    k.has_weight_decay = weight_decay != 0.0;
    k.has_reg_inside_moment = reg_inside_moment != 0.0;
    k.beta1 = float(beta1);
    k.gain = float(gain_2);
    k.shrink = float(shrink);
    k.step_size = float(step_size);
    tensor.scalar(kFirstScalar + 0) = new_exp_avg_sq;
    tensor.scalar(kFirstScalar + 1) = new_max_exp_avg_sq;
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats direction = scaled_grad * k.normalise;
    const Floats param = x[0];
    const Floats g = select(k.has_reg_inside_moment, select(k.has_weight_decay, direction + k.weight_decay * param, direction), scaled_grad);
    const Floats exp_avg = x[2];
    const Floats new_exp_avg = k.beta1 * exp_avg + k.gain * g;
    const Floats new_param = k.shrink * param - k.step_size * new_exp_avg;
    x[0] = new_param;
    x[2] = new_exp_avg;
  }
};

struct NovogradMaxNormStage0 : StageDefaults {
  static constexpr const char* kId = "novograd_max_norm_0_079f58b1cf58";
  static constexpr unsigned kReads = 0b10;  // grad
  static constexpr unsigned kHoldsSigned = 0b100;  // exp_avg
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 3;
  static constexpr int kFirstScalar = 1;
  static constexpr int kSums = 1;
  static constexpr int kTerms = 1;
  static constexpr unsigned kPeaks = 0b1;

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
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    terms[0] = magnitude(scaled_grad);
  }
};

struct NovogradMaxNormStage1 : StageDefaults {
  static constexpr const char* kId = "novograd_max_norm_1_079f58b1cf58";
  static constexpr unsigned kReads = 0b111;  // param, grad, exp_avg
  static constexpr unsigned kWrites = 0b101;  // param, exp_avg
  static constexpr unsigned kHoldsSigned = 0b100;  // exp_avg
  static constexpr int kSlots = 3;
  static constexpr int kFirstScalar = 1;

  struct Coefficients {
    float grad_factor;
    float normalise;
    float weight_decay;
    bool has_weight_decay;
    bool has_reg_inside_moment;
    float beta1;
    float gain;
    float shrink;
    float step_size;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double max_grad_norm = tensor.option(1);
    const double grad_norm = tensor.grad_norm();
    const double tensor_grad_norm = tensor.tensor_grad_norm();
    const double max_tensor_grad_norm = tensor.option(3);
    const double maximize = tensor.option(2);
    const double grad_scale = tensor.option(0);
    const double sample = tensor.sum(0);
    const double exp_avg_sq = tensor.scalar(kFirstScalar + 0);
    const double old = root(exp_avg_sq);
    const double init_zero = tensor.option(4);
    const double step = tensor.step();
    const double restart_at_zero = tensor.option(5);
    const bool starts = ((!(init_zero != 0.0)) && (step == 1.0)) || ((restart_at_zero != 0.0) && (old == 0.0));
    const double beta2 = tensor.option(6);
    const double gain = 1.0 - beta2;
    const double average = select(starts, sample, beta2 * old + gain * sample);
    const double new_exp_avg_sq = average * average;
    const double max_exp_avg_sq = tensor.scalar(kFirstScalar + 1);
    const double new_max_exp_avg_sq = select((new_exp_avg_sq < max_exp_avg_sq) || (max_exp_avg_sq != max_exp_avg_sq), max_exp_avg_sq, new_exp_avg_sq);
    const double beta1 = tensor.option(7);
    const double bias_correction = tensor.option(8);
    const double c1 = select(bias_correction != 0.0, 1.0 - powi(beta1, step), 1.0);
    const double c2 = select(bias_correction != 0.0, 1.0 - powi(beta2, step), 1.0);
    const double amsgrad = tensor.option(9);
    const double average_2 = select(amsgrad != 0.0, new_max_exp_avg_sq, new_exp_avg_sq);
    const double eps = tensor.option(10);
    const double inverse_root = 1.0 / root(c2);
    const double normalise = 1.0 / (root(average_2) * inverse_root + eps);
    const double lr = tensor.option(11);
    const double reg_inside_moment = tensor.option(12);
    const double step_size = lr / c1 * select(reg_inside_moment != 0.0, 1.0, normalise);
    const double grad_averaging = tensor.option(13);
    const double gain_2 = select(grad_averaging != 0.0, 1.0 - beta1, 1.0);
    const double weight_decay = tensor.option(14);
    const double shrink = select(reg_inside_moment != 0.0, 1.0, 1.0 - lr * weight_decay);
    const double padded_norm = grad_norm + 1e-06;
    const double clip = select(max_grad_norm != 0.0, select(padded_norm <= max_grad_norm, 1.0, max_grad_norm / padded_norm), 1.0);
    const double padded_norm_2 = tensor_grad_norm + 1e-06;
    const double own_clip = select(padded_norm_2 <= max_tensor_grad_norm, 1.0, max_tensor_grad_norm / padded_norm_2);
    const double clip_2 = select(max_tensor_grad_norm != 0.0, select((own_clip < clip) || (own_clip != own_clip), own_clip, clip), clip);
    const double grad_factor = select(maximize != 0.0, clip_2 * -1.0, clip_2) / grad_scale;
    k.grad_factor = float(grad_factor);
    k.normalise = float(normalise);
    k.weight_decay = float(weight_decay);
    k.has_weight_decay = weight_decay != 0.0;
    k.has_reg_inside_moment = reg_inside_moment != 0.0;
    k.beta1 = float(beta1);
    k.gain = float(gain_2);
    k.shrink = float(shrink);
    k.step_size = float(step_size);
    tensor.scalar(kFirstScalar + 0) = new_exp_avg_sq;
    tensor.scalar(kFirstScalar + 1) = new_max_exp_avg_sq;
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats direction = scaled_grad * k.normalise;
    const Floats param = x[0];
    const Floats g = select(k.has_reg_inside_moment, select(k.has_weight_decay, direction + k.weight_decay * param, direction), scaled_grad);
    const Floats exp_avg = x[2];
    const Floats new_exp_avg = k.beta1 * exp_avg + k.gain * g;
    const Floats new_param = k.shrink * param - k.step_size * new_exp_avg;
    x[0] = new_param;
    x[2] = new_exp_avg;
  }
};

struct NovogradWithNormsStage1 : StageDefaults {
  static constexpr const char* kId = "novograd_with_norms_1_f2e04455c766";
  static constexpr unsigned kReads = 0b111;  // param, grad, exp_avg
  static constexpr unsigned kWrites = 0b101;  // param, exp_avg
  static constexpr unsigned kHoldsSigned = 0b100;  // exp_avg
  static constexpr int kSlots = 3;
  static constexpr int kFirstScalar = 1;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
    float grad_factor;
    float normalise;
    float weight_decay;
    bool has_weight_decay;
    bool has_reg_inside_moment;
    float beta1;
    float gain;
    float shrink;
    float step_size;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double max_grad_norm = tensor.option(1);
    const double grad_norm = tensor.grad_norm();
    const double tensor_grad_norm = tensor.tensor_grad_norm();
    const double max_tensor_grad_norm = tensor.option(3);
    const double maximize = tensor.option(2);
    const double grad_scale = tensor.option(0);
    const double sample = tensor.sum(0);
    const double exp_avg_sq = tensor.scalar(kFirstScalar + 0);
    const double init_zero = tensor.option(4);
    const double step = tensor.step();
    const double restart_at_zero = tensor.option(5);
    const bool starts = ((!(init_zero != 0.0)) && (step == 1.0)) || ((restart_at_zero != 0.0) && (exp_avg_sq == 0.0));
    const double beta2 = tensor.option(6);
    const double gain = 1.0 - beta2;
    const double new_exp_avg_sq = select(starts, sample, beta2 * exp_avg_sq + gain * sample);
    const double max_exp_avg_sq = tensor.scalar(kFirstScalar + 1);
    const double new_max_exp_avg_sq = select((new_exp_avg_sq < max_exp_avg_sq) || (max_exp_avg_sq != max_exp_avg_sq), max_exp_avg_sq, new_exp_avg_sq);
    const double beta1 = tensor.option(7);
    const double bias_correction = tensor.option(8);
    const double c1 = select(bias_correction != 0.0, 1.0 - powi(beta1, step), 1.0);
    const double c2 = select(bias_correction != 0.0, 1.0 - powi(beta2, step), 1.0);
    const double amsgrad = tensor.option(9);
    const double average = select(amsgrad != 0.0, new_max_exp_avg_sq, new_exp_avg_sq);
    const double eps = tensor.option(10);
    const double inverse_root = 1.0 / root(c2);
    const double normalise = 1.0 / (root(average) * inverse_root + eps);
    const double lr = tensor.option(11);
    const double reg_inside_moment = tensor.option(12);
    const double step_size = lr / c1 * select(reg_inside_moment != 0.0, 1.0, normalise);
    const double grad_averaging = tensor.option(13);
    const double gain_2 = select(grad_averaging != 0.0, 1.0 - beta1, 1.0);
    const double weight_decay = tensor.option(14);
    const double shrink = select(reg_inside_moment != 0.0, 1.0, 1.0 - lr * weight_decay);
    const double padded_norm = grad_norm + 1e-06;
    const double clip = select(max_grad_norm != 0.0, select(padded_norm <= max_grad_norm, 1.0, max_grad_norm / padded_norm), 1.0);
    const double padded_norm_2 = tensor_grad_norm + 1e-06;
    const double own_clip = select(padded_norm_2 <= max_tensor_grad_norm, 1.0, max_tensor_grad_norm / padded_norm_2);
    const double clip_2 = select(max_tensor_grad_norm != 0.0, select((own_clip < clip) || (own_clip != own_clip), own_clip, clip), clip);
    const double grad_factor = select(maximize != 0.0, clip_2 * -1.0, clip_2) / grad_scale;
    k.grad_factor = float(grad_factor);
    k.normalise = float(normalise);
    k.weight_decay = float(weight_decay);
    k.has_weight_decay = weight_decay != 0.0;
    k.has_reg_inside_moment = reg_inside_moment != 0.0;
    k.beta1 = float(beta1);
    k.gain = float(gain_2);
    k.shrink = float(shrink);
    k.step_size = float(step_size);
    tensor.scalar(kFirstScalar + 0) = new_exp_avg_sq;
    tensor.scalar(kFirstScalar + 1) = new_max_exp_avg_sq;
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats direction = scaled_grad * k.normalise;
    const Floats param = x[0];
    const Floats g = select(k.has_reg_inside_moment, select(k.has_weight_decay, direction + k.weight_decay * param, direction), scaled_grad);
    const Floats exp_avg = x[2];
    const Floats new_exp_avg = k.beta1 * exp_avg + k.gain * g;
    const Floats new_param = k.shrink * param - k.step_size * new_exp_avg;
    const Floats update = new_param - param;
    x[0] = new_param;
    x[2] = new_exp_avg;
    terms[0] = new_param * new_param;
    terms[1] = update * update;
  }
};

struct NovogradMaxNormWithNormsStage1 : StageDefaults {
  static constexpr const char* kId = "novograd_max_norm_with_norms_1_e2c72ffe47e1";
  static constexpr unsigned kReads = 0b111;  // param, grad, exp_avg
  static constexpr unsigned kWrites = 0b101;  // param, exp_avg
  static constexpr unsigned kHoldsSigned = 0b100;  // exp_avg
  static constexpr int kSlots = 3;
  static constexpr int kFirstScalar = 1;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
    float grad_factor;
    float normalise;
    float weight_decay;
    bool has_weight_decay;
    bool has_reg_inside_moment;
    float beta1;
    float gain;
    float shrink;
    float step_size;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double max_grad_norm = tensor.option(1);
    const double grad_norm = tensor.grad_norm();
    const double tensor_grad_norm = tensor.tensor_grad_norm();
    const double max_tensor_grad_norm = tensor.option(3);
    const double maximize = tensor.option(2);
    const double grad_scale = tensor.option(0);
    const double sample = tensor.sum(0);
    const double exp_avg_sq = tensor.scalar(kFirstScalar + 0);
    const double old = root(exp_avg_sq);
    const double init_zero = tensor.option(4);
    const double step = tensor.step();
    const double restart_at_zero = tensor.option(5);
    const bool starts = ((!(init_zero != 0.0)) && (step == 1.0)) || ((restart_at_zero != 0.0) && (old == 0.0));
    const double beta2 = tensor.option(6);
    const double gain = 1.0 - beta2;
    const double average = select(starts, sample, beta2 * old + gain * sample);
    const double new_exp_avg_sq = average * average;
    const double max_exp_avg_sq = tensor.scalar(kFirstScalar + 1);
    const double new_max_exp_avg_sq = select((new_exp_avg_sq < max_exp_avg_sq) || (max_exp_avg_sq != max_exp_avg_sq), max_exp_avg_sq, new_exp_avg_sq);
    const double beta1 = tensor.option(7);
    const double bias_correction = tensor.option(8);
    const double c1 = select(bias_correction != 0.0, 1.0 - powi(beta1, step), 1.0);
    const double c2 = select(bias_correction != 0.0, 1.0 - powi(beta2, step), 1.0);
    const double amsgrad = tensor.option(9);
    const double average_2 = select(amsgrad != 0.0, new_max_exp_avg_sq, new_exp_avg_sq);
    const double eps = tensor.option(10);
    const double inverse_root = 1.0 / root(c2);
    const double normalise = 1.0 / (root(average_2) * inverse_root + eps);
    const double lr = tensor.option(11);
    const double reg_inside_moment = tensor.option(12);
    const double step_size = lr / c1 * select(reg_inside_moment != 0.0, 1.0, normalise);
    const double grad_averaging = tensor.option(13);
    const double gain_2 = select(grad_averaging != 0.0, 1.0 - beta1, 1.0);
    const double weight_decay = tensor.option(14);
    const double shrink = select(reg_inside_moment != 0.0, 1.0, 1.0 - lr * weight_decay);
    const double padded_norm = grad_norm + 1e-06;
    const double clip = select(max_grad_norm != 0.0, select(padded_norm <= max_grad_norm, 1.0, max_grad_norm / padded_norm), 1.0);
    const double padded_norm_2 = tensor_grad_norm + 1e-06;
    const double own_clip = select(padded_norm_2 <= max_tensor_grad_norm, 1.0, max_tensor_grad_norm / padded_norm_2);
    const double clip_2 = select(max_tensor_grad_norm != 0.0, select((own_clip < clip) || (own_clip != own_clip), own_clip, clip), clip);
    const double grad_factor = select(maximize != 0.0, clip_2 * -1.0, clip_2) / grad_scale;
    k.grad_factor = float(grad_factor);
    k.normalise = float(normalise);
    k.weight_decay = float(weight_decay);
    k.has_weight_decay = weight_decay != 0.0;
    k.has_reg_inside_moment = reg_inside_moment != 0.0;
    k.beta1 = float(beta1);
    k.gain = float(gain_2);
    k.shrink = float(shrink);
    k.step_size = float(step_size);
    tensor.scalar(kFirstScalar + 0) = new_exp_avg_sq;
    tensor.scalar(kFirstScalar + 1) = new_max_exp_avg_sq;
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats direction = scaled_grad * k.normalise;
    const Floats param = x[0];
    const Floats g = select(k.has_reg_inside_moment, select(k.has_weight_decay, direction + k.weight_decay * param, direction), scaled_grad);
    const Floats exp_avg = x[2];
    const Floats new_exp_avg = k.beta1 * exp_avg + k.gain * g;
    const Floats new_param = k.shrink * param - k.step_size * new_exp_avg;
    const Floats update = new_param - param;
    x[0] = new_param;
    x[2] = new_exp_avg;
    terms[0] = new_param * new_param;
    terms[1] = update * update;
  }
};

}  // namespace fusedopt
