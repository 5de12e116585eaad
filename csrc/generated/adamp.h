// Generated from fusedopt.optim.adamp.AdampRule by `make generate`. Do not edit.
#pragma once

#include "core/stage.h"

namespace fusedopt {

struct AdampStage0 : StageDefaults {
  static constexpr const char* kId = "adamp_0_9d6c526f0600";
  static constexpr unsigned kReads = 0b1111;  // param, grad, exp_avg, exp_avg_sq
  static constexpr unsigned kWrites = 0b1101;  // param, exp_avg, exp_avg_sq
  static constexpr unsigned kHoldsSigned = 0b100;  // exp_avg
  static constexpr unsigned kHoldsSquares = 0b1000;  // exp_avg_sq
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 4;

  struct Coefficients {
    float grad_factor;
    float beta1;
    float gain;
    float beta2;
    float square_gain;
    float gain_2;
    bool has_nesterov;
    float inverse_root;
    float eps;
    float gain_3;
    float square_gain_2;
    float factor;
    float factor_2;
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
    const double beta1 = tensor.option(4);
    const double gain = 1.0 - beta1;
    const double beta2 = tensor.option(5);
    const double square_gain = 1.0 - beta2;
    const double nesterov = tensor.option(6);
    const double gain_2 = 1.0 - beta1;
    const double step = tensor.step();
    const double correction = 1.0 - powi(beta2, step);
    const double eps = tensor.option(7);
    const double inverse_root = 1.0 / root(correction);
    const double weight_decay = tensor.option(8);
    const double gain_3 = 1.0 - beta1;
    const double square_gain_2 = 1.0 - beta2;
    const double lr = tensor.option(9);
    k.grad_factor = float(grad_factor);
    k.beta1 = float(beta1);
    k.gain = float(gain);
    k.beta2 = float(beta2);
    k.square_gain = float(square_gain);
    k.gain_2 = float(gain_2);
    k.has_nesterov = nesterov != 0.0;
    k.inverse_root = float(inverse_root);
    k.eps = float(eps);
    k.gain_3 = float(gain_3);
    k.square_gain_2 = float(square_gain_2);
    k.factor = float(1.0 - lr * weight_decay);
    k.factor_2 = float(lr / (1.0 - powi(beta1, step)));
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats exp_avg = x[2];
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats m = k.beta1 * exp_avg + k.gain * scaled_grad;
    const Floats exp_avg_sq = x[3];
    const Floats v = k.beta2 * exp_avg_sq + k.square_gain * scaled_grad * scaled_grad;
    const Floats ahead = select(k.has_nesterov, k.beta1 * m + k.gain_2 * scaled_grad, m);
    const Floats d = ahead / (root(v) * k.inverse_root + k.eps);
    const Floats new_exp_avg = k.beta1 * exp_avg + k.gain_3 * scaled_grad;
    const Floats new_exp_avg_sq = k.beta2 * exp_avg_sq + k.square_gain_2 * scaled_grad * scaled_grad;
    const Floats param = x[0];
    const Floats new_param = k.factor * param - k.factor_2 * d;
    x[0] = new_param;
    x[2] = new_exp_avg;
    x[3] = new_exp_avg_sq;
  }
};

struct AdampProjectsStage0 : StageDefaults {
  static constexpr const char* kId = "adamp_projects_0_949e02364920";
  static constexpr Walk kWalk = Walk::kTiles;  // over the elements
  static constexpr unsigned kReads = 0b1111;  // param, grad, exp_avg, exp_avg_sq
  static constexpr unsigned kHoldsSigned = 0b100;  // exp_avg
  static constexpr unsigned kHoldsSquares = 0b1000;  // exp_avg_sq
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 4;
  static constexpr int kFirstLength = 2;
  static constexpr int kTerms = 4;
  static constexpr unsigned kRowOperands = 0b1111;

  struct Coefficients {
    float grad_factor;
    float beta1;
    float gain;
    float beta2;
    float square_gain;
    float gain_2;
    bool has_nesterov;
    float inverse_root;
    float eps;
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
    const double beta1 = tensor.option(4);
    const double gain = 1.0 - beta1;
    const double beta2 = tensor.option(5);
    const double square_gain = 1.0 - beta2;
    const double nesterov = tensor.option(6);
    const double gain_2 = 1.0 - beta1;
    const double step = tensor.step();
    const double correction = 1.0 - powi(beta2, step);
    const double eps = tensor.option(7);
    const double inverse_root = 1.0 / root(correction);
    k.grad_factor = float(grad_factor);
    k.beta1 = float(beta1);
    k.gain = float(gain);
    k.beta2 = float(beta2);
    k.square_gain = float(square_gain);
    k.gain_2 = float(gain_2);
    k.has_nesterov = nesterov != 0.0;
    k.inverse_root = float(inverse_root);
    k.eps = float(eps);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats param = x[0];
    const Floats exp_avg = x[2];
    const Floats m = k.beta1 * exp_avg + k.gain * scaled_grad;
    const Floats exp_avg_sq = x[3];
    const Floats v = k.beta2 * exp_avg_sq + k.square_gain * scaled_grad * scaled_grad;
    const Floats ahead = select(k.has_nesterov, k.beta1 * m + k.gain_2 * scaled_grad, m);
    terms[0] = scaled_grad * param;
    terms[1] = scaled_grad * scaled_grad;
    terms[2] = param * param;
    terms[3] = param * (ahead / (root(v) * k.inverse_root + k.eps));
  }
};

struct AdampProjectsStage1 : StageDefaults {
  static constexpr const char* kId = "adamp_projects_1_949e02364920";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis0
  static constexpr unsigned kReads = 0b1111;  // scratch, scratch, scratch, scratch
  static constexpr int kSlots = 5;
  static constexpr int kFirstLength = 2;
  static constexpr int kSums = 5;
  static constexpr int kTerms = 5;

  struct Coefficients {
    float eps;
    float factor;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double eps = tensor.option(7);
    const double axis0_length = tensor.length(kFirstLength + 0);
    const double delta = tensor.option(8);
    k.eps = float(eps);
    k.factor = float(delta / root(axis0_length));
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats dot = x[0];
    const Floats grad_sq = x[1];
    const Floats param_sq = x[2];
    const Floats _ = x[3];
    const Floats shared = root(grad_sq);
    const Floats shared_2 = root(param_sq);
    const Floats cosine = magnitude(dot) / (select((k.eps < shared) || (shared != shared), shared, splat(k.eps)) * select((k.eps < shared_2) || (shared_2 != shared_2), shared_2, splat(k.eps)));
    const Floats is_oblique = select(cosine < k.factor, splat(float(0.0)), splat(float(1.0)));
    terms[0] = is_oblique;
    terms[1] = dot;
    terms[2] = grad_sq;
    terms[3] = param_sq;
    terms[4] = _;
  }
};

struct AdampProjectsStage2 : StageDefaults {
  static constexpr const char* kId = "adamp_projects_2_949e02364920";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis0
  static constexpr unsigned kReads = 0b1100;  // scratch, scratch
  static constexpr unsigned kWrites = 0b10000;  // scratch
  static constexpr int kSlots = 5;
  static constexpr int kFirstLength = 2;

  struct Coefficients {
    float eps;
    float factor;
    bool per_channel;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double eps = tensor.option(7);
    const double oblique_channels = tensor.sum(0);
    const double param_sq = tensor.sum(3);
    const double _ = tensor.sum(4);
    const bool per_channel = oblique_channels == 0.0;
    const double padded_norm = root(param_sq) + eps;
    k.eps = float(eps);
    k.factor = float(_ / padded_norm / padded_norm);
    k.per_channel = per_channel;
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats param_sq = x[2];
    const Floats _ = x[3];
    const Floats padded_norm = root(param_sq) + k.eps;
    const Floats share = select(k.per_channel, _ / padded_norm / padded_norm, splat(k.factor));
    x[4] = share;
  }
};

struct AdampProjectsStage3 : StageDefaults {
  static constexpr const char* kId = "adamp_projects_3_949e02364920";
  static constexpr Walk kWalk = Walk::kTiles;  // over the elements
  static constexpr unsigned kReads = 0b1111;  // param, grad, exp_avg, exp_avg_sq
  static constexpr unsigned kWrites = 0b1101;  // param, exp_avg, exp_avg_sq
  static constexpr unsigned kHoldsSigned = 0b100;  // exp_avg
  static constexpr unsigned kHoldsSquares = 0b1000;  // exp_avg_sq
  static constexpr int kSlots = 4;
  static constexpr int kFirstLength = 2;
  static constexpr int kLineInputs = 1;
  static constexpr int kFirstOperand = 4;
  static constexpr unsigned kRowOperands = 0b1;

  struct Coefficients {
    float grad_factor;
    float beta1;
    float gain;
    float beta2;
    float square_gain;
    float gain_2;
    bool has_nesterov;
    float inverse_root;
    float eps;
    bool invariant;
    float gain_3;
    float square_gain_2;
    float factor;
    float factor_2;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double max_grad_norm = tensor.option(1);
    const double grad_norm = tensor.grad_norm();
    const double tensor_grad_norm = tensor.tensor_grad_norm();
    const double max_tensor_grad_norm = tensor.option(3);
    const double maximize = tensor.option(2);
    const double grad_scale = tensor.option(0);
    const double beta1 = tensor.option(4);
    const double beta2 = tensor.option(5);
    const double nesterov = tensor.option(6);
    const double step = tensor.step();
    const double eps = tensor.option(7);
    const double delta = tensor.option(8);
    const double oblique_channels = tensor.sum(0);
    const double dot = tensor.sum(1);
    const double grad_sq = tensor.sum(2);
    const double param_sq = tensor.sum(3);
    const bool per_channel = oblique_channels == 0.0;
    const double tensor_length = tensor.length(kFirstLength + 1);
    const double shared = root(grad_sq);
    const double shared_2 = root(param_sq);
    const double cosine = magnitude(dot) / (select((eps < shared) || (shared != shared), shared, eps) * select((eps < shared_2) || (shared_2 != shared_2), shared_2, eps));
    const bool invariant = per_channel || (cosine < delta / root(tensor_length));
    const double padded_norm = grad_norm + 1e-06;
    const double clip = select(max_grad_norm != 0.0, select(padded_norm <= max_grad_norm, 1.0, max_grad_norm / padded_norm), 1.0);
    const double padded_norm_2 = tensor_grad_norm + 1e-06;
    const double own_clip = select(padded_norm_2 <= max_tensor_grad_norm, 1.0, max_tensor_grad_norm / padded_norm_2);
    const double clip_2 = select(max_tensor_grad_norm != 0.0, select((own_clip < clip) || (own_clip != own_clip), own_clip, clip), clip);
    const double grad_factor = select(maximize != 0.0, clip_2 * -1.0, clip_2) / grad_scale;
    const double gain = 1.0 - beta1;
    const double square_gain = 1.0 - beta2;
    const double gain_2 = 1.0 - beta1;
    const double correction = 1.0 - powi(beta2, step);
    const double inverse_root = 1.0 / root(correction);
    const double weight_decay = tensor.option(9);
    const double wd_ratio = tensor.option(10);
    const double decay = weight_decay * select(invariant, wd_ratio, 1.0);
    const double gain_3 = 1.0 - beta1;
    const double square_gain_2 = 1.0 - beta2;
    const double lr = tensor.option(11);
    k.grad_factor = float(grad_factor);
    k.beta1 = float(beta1);
    k.gain = float(gain);
    k.beta2 = float(beta2);
    k.square_gain = float(square_gain);
    k.gain_2 = float(gain_2);
    k.has_nesterov = nesterov != 0.0;
    k.inverse_root = float(inverse_root);
    k.eps = float(eps);
    k.invariant = invariant;
    k.gain_3 = float(gain_3);
    k.square_gain_2 = float(square_gain_2);
    k.factor = float(1.0 - lr * decay);
    k.factor_2 = float(lr / (1.0 - powi(beta1, step)));
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats* lines, Floats*) {
    const Floats exp_avg = x[2];
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats m = k.beta1 * exp_avg + k.gain * scaled_grad;
    const Floats exp_avg_sq = x[3];
    const Floats v = k.beta2 * exp_avg_sq + k.square_gain * scaled_grad * scaled_grad;
    const Floats ahead = select(k.has_nesterov, k.beta1 * m + k.gain_2 * scaled_grad, m);
    const Floats d = ahead / (root(v) * k.inverse_root + k.eps);
    const Floats param = x[0];
    const Floats d_2 = select(k.invariant, d - lines[0] * param, d);
    const Floats new_exp_avg = k.beta1 * exp_avg + k.gain_3 * scaled_grad;
    const Floats new_exp_avg_sq = k.beta2 * exp_avg_sq + k.square_gain_2 * scaled_grad * scaled_grad;
    const Floats new_param = k.factor * param - k.factor_2 * d_2;
    x[0] = new_param;
    x[2] = new_exp_avg;
    x[3] = new_exp_avg_sq;
  }
};

using AdampProjectsStages = List<
    AdampProjectsStage0,
    AdampProjectsStage1,
    AdampProjectsStage2,
    AdampProjectsStage3>;

struct AdampWithNormsStage0 : StageDefaults {
  static constexpr const char* kId = "adamp_with_norms_0_679dc2e6762f";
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
    float beta1;
    float gain;
    float beta2;
    float square_gain;
    float gain_2;
    bool has_nesterov;
    float inverse_root;
    float eps;
    float gain_3;
    float square_gain_2;
    float factor;
    float factor_2;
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
    const double beta1 = tensor.option(4);
    const double gain = 1.0 - beta1;
    const double beta2 = tensor.option(5);
    const double square_gain = 1.0 - beta2;
    const double nesterov = tensor.option(6);
    const double gain_2 = 1.0 - beta1;
    const double step = tensor.step();
    const double correction = 1.0 - powi(beta2, step);
    const double eps = tensor.option(7);
    const double inverse_root = 1.0 / root(correction);
    const double weight_decay = tensor.option(8);
    const double gain_3 = 1.0 - beta1;
    const double square_gain_2 = 1.0 - beta2;
    const double lr = tensor.option(9);
    k.grad_factor = float(grad_factor);
    k.beta1 = float(beta1);
    k.gain = float(gain);
    k.beta2 = float(beta2);
    k.square_gain = float(square_gain);
    k.gain_2 = float(gain_2);
    k.has_nesterov = nesterov != 0.0;
    k.inverse_root = float(inverse_root);
    k.eps = float(eps);
    k.gain_3 = float(gain_3);
    k.square_gain_2 = float(square_gain_2);
    k.factor = float(1.0 - lr * weight_decay);
    k.factor_2 = float(lr / (1.0 - powi(beta1, step)));
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats exp_avg = x[2];
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats m = k.beta1 * exp_avg + k.gain * scaled_grad;
    const Floats exp_avg_sq = x[3];
    const Floats v = k.beta2 * exp_avg_sq + k.square_gain * scaled_grad * scaled_grad;
    const Floats ahead = select(k.has_nesterov, k.beta1 * m + k.gain_2 * scaled_grad, m);
    const Floats d = ahead / (root(v) * k.inverse_root + k.eps);
    const Floats new_exp_avg = k.beta1 * exp_avg + k.gain_3 * scaled_grad;
    const Floats new_exp_avg_sq = k.beta2 * exp_avg_sq + k.square_gain_2 * scaled_grad * scaled_grad;
    const Floats param = x[0];
    const Floats new_param = k.factor * param - k.factor_2 * d;
    const Floats update = new_param - param;
    x[0] = new_param;
    x[2] = new_exp_avg;
    x[3] = new_exp_avg_sq;
    terms[0] = new_param * new_param;
    terms[1] = update * update;
  }
};

struct AdampProjectsWithNormsStage3 : StageDefaults {
  static constexpr const char* kId = "adamp_projects_with_norms_3_c5c285f14384";
  static constexpr Walk kWalk = Walk::kTiles;  // over the elements
  static constexpr unsigned kReads = 0b1111;  // param, grad, exp_avg, exp_avg_sq
  static constexpr unsigned kWrites = 0b1101;  // param, exp_avg, exp_avg_sq
  static constexpr unsigned kHoldsSigned = 0b100;  // exp_avg
  static constexpr unsigned kHoldsSquares = 0b1000;  // exp_avg_sq
  static constexpr int kSlots = 4;
  static constexpr int kFirstLength = 2;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 2;
  static constexpr int kLineInputs = 1;
  static constexpr int kFirstOperand = 4;
  static constexpr unsigned kRowOperands = 0b1;
  static constexpr bool kIsRare = true;

  struct Coefficients {
    float grad_factor;
    float beta1;
    float gain;
    float beta2;
    float square_gain;
    float gain_2;
    bool has_nesterov;
    float inverse_root;
    float eps;
    bool invariant;
    float gain_3;
    float square_gain_2;
    float factor;
    float factor_2;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double max_grad_norm = tensor.option(1);
    const double grad_norm = tensor.grad_norm();
    const double tensor_grad_norm = tensor.tensor_grad_norm();
    const double max_tensor_grad_norm = tensor.option(3);
    const double maximize = tensor.option(2);
    const double grad_scale = tensor.option(0);
    const double beta1 = tensor.option(4);
    const double beta2 = tensor.option(5);
    const double nesterov = tensor.option(6);
    const double step = tensor.step();
    const double eps = tensor.option(7);
    const double delta = tensor.option(8);
    const double oblique_channels = tensor.sum(0);
    const double dot = tensor.sum(1);
    const double grad_sq = tensor.sum(2);
    const double param_sq = tensor.sum(3);
    const bool per_channel = oblique_channels == 0.0;
    const double tensor_length = tensor.length(kFirstLength + 1);
    const double shared = root(grad_sq);
    const double shared_2 = root(param_sq);
    const double cosine = magnitude(dot) / (select((eps < shared) || (shared != shared), shared, eps) * select((eps < shared_2) || (shared_2 != shared_2), shared_2, eps));
    const bool invariant = per_channel || (cosine < delta / root(tensor_length));
    const double padded_norm = grad_norm + 1e-06;
    const double clip = select(max_grad_norm != 0.0, select(padded_norm <= max_grad_norm, 1.0, max_grad_norm / padded_norm), 1.0);
    const double padded_norm_2 = tensor_grad_norm + 1e-06;
    const double own_clip = select(padded_norm_2 <= max_tensor_grad_norm, 1.0, max_tensor_grad_norm / padded_norm_2);
    const double clip_2 = select(max_tensor_grad_norm != 0.0, select((own_clip < clip) || (own_clip != own_clip), own_clip, clip), clip);
    const double grad_factor = select(maximize != 0.0, clip_2 * -1.0, clip_2) / grad_scale;
    const double gain = 1.0 - beta1;
    const double square_gain = 1.0 - beta2;
    const double gain_2 = 1.0 - beta1;
    const double correction = 1.0 - powi(beta2, step);
    const double inverse_root = 1.0 / root(correction);
    const double weight_decay = tensor.option(9);
    const double wd_ratio = tensor.option(10);
    const double decay = weight_decay * select(invariant, wd_ratio, 1.0);
    const double gain_3 = 1.0 - beta1;
    const double square_gain_2 = 1.0 - beta2;
    const double lr = tensor.option(11);
    k.grad_factor = float(grad_factor);
    k.beta1 = float(beta1);
    k.gain = float(gain);
    k.beta2 = float(beta2);
    k.square_gain = float(square_gain);
    k.gain_2 = float(gain_2);
    k.has_nesterov = nesterov != 0.0;
    k.inverse_root = float(inverse_root);
    k.eps = float(eps);
    k.invariant = invariant;
    k.gain_3 = float(gain_3);
    k.square_gain_2 = float(square_gain_2);
    k.factor = float(1.0 - lr * decay);
    k.factor_2 = float(lr / (1.0 - powi(beta1, step)));
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats* lines, Floats* terms) {
    const Floats exp_avg = x[2];
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats m = k.beta1 * exp_avg + k.gain * scaled_grad;
    const Floats exp_avg_sq = x[3];
    const Floats v = k.beta2 * exp_avg_sq + k.square_gain * scaled_grad * scaled_grad;
    const Floats ahead = select(k.has_nesterov, k.beta1 * m + k.gain_2 * scaled_grad, m);
    const Floats d = ahead / (root(v) * k.inverse_root + k.eps);
    const Floats param = x[0];
    const Floats d_2 = select(k.invariant, d - lines[0] * param, d);
    const Floats new_exp_avg = k.beta1 * exp_avg + k.gain_3 * scaled_grad;
    const Floats new_exp_avg_sq = k.beta2 * exp_avg_sq + k.square_gain_2 * scaled_grad * scaled_grad;
    const Floats new_param = k.factor * param - k.factor_2 * d_2;
    const Floats update = new_param - param;
    x[0] = new_param;
    x[2] = new_exp_avg;
    x[3] = new_exp_avg_sq;
    terms[0] = new_param * new_param;
    terms[1] = update * update;
  }
};

using AdampProjectsWithNormsStages = List<
    AdampProjectsStage0,
    AdampProjectsStage1,
    AdampProjectsStage2,
    AdampProjectsWithNormsStage3>;

}  // namespace fusedopt
