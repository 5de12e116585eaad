// Generated from fusedopt.optim.adamp.SgdpRule by `make generate`. Do not edit.
#pragma once

#include "core/stage.h"

namespace fusedopt {

struct SgdpStage0 : StageDefaults {
  static constexpr const char* kId = "sgdp_0_7eb1c4bd49e1";
  static constexpr unsigned kReads = 0b111;  // param, grad, momentum
  static constexpr unsigned kWrites = 0b101;  // param, momentum
  static constexpr unsigned kHoldsSigned = 0b100;  // momentum
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 3;

  struct Coefficients {
    float momentum;
    float grad_factor;
    float factor;
    bool has_nesterov;
    float factor_2;
    bool has_nesterov_2;
    float factor_3;
    float lr;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double momentum = tensor.option(4);
    const double dampening = tensor.option(5);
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
    const double nesterov = tensor.option(6);
    const double weight_decay = tensor.option(7);
    const double lr = tensor.option(8);
    k.momentum = float(momentum);
    k.grad_factor = float(grad_factor);
    k.factor = float(1.0 - dampening);
    k.has_nesterov = nesterov != 0.0;
    k.factor_2 = float(1.0 - dampening);
    k.has_nesterov_2 = nesterov != 0.0;
    k.factor_3 = float(1.0 - lr * weight_decay / (1.0 - momentum));
    k.lr = float(lr);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats momentum = x[2];
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats b = k.momentum * momentum + k.factor * scaled_grad;
    const Floats d = select(k.has_nesterov, scaled_grad + k.momentum * b, b);
    const Floats new_momentum = select(k.has_nesterov_2, k.momentum * momentum + k.factor_2 * scaled_grad, d);
    const Floats param = x[0];
    const Floats new_param = k.factor_3 * param - k.lr * d;
    x[0] = new_param;
    x[2] = new_momentum;
  }
};

struct SgdpProjectsStage0 : StageDefaults {
  static constexpr const char* kId = "sgdp_projects_0_12a00db74b0c";
  static constexpr Walk kWalk = Walk::kTiles;  // over the elements
  static constexpr unsigned kReads = 0b111;  // param, grad, momentum
  static constexpr unsigned kHoldsSigned = 0b100;  // momentum
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 3;
  static constexpr int kFirstLength = 1;
  static constexpr int kTerms = 4;
  static constexpr unsigned kRowOperands = 0b1111;

  struct Coefficients {
    float grad_factor;
    float momentum;
    float factor;
    bool has_nesterov;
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
    const double momentum = tensor.option(4);
    const double dampening = tensor.option(5);
    const double nesterov = tensor.option(6);
    k.grad_factor = float(grad_factor);
    k.momentum = float(momentum);
    k.factor = float(1.0 - dampening);
    k.has_nesterov = nesterov != 0.0;
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats param = x[0];
    const Floats momentum = x[2];
    const Floats b = k.momentum * momentum + k.factor * scaled_grad;
    terms[0] = scaled_grad * param;
    terms[1] = scaled_grad * scaled_grad;
    terms[2] = param * param;
    terms[3] = param * select(k.has_nesterov, scaled_grad + k.momentum * b, b);
  }
};

struct SgdpProjectsStage1 : StageDefaults {
  static constexpr const char* kId = "sgdp_projects_1_12a00db74b0c";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis0
  static constexpr unsigned kReads = 0b1111;  // scratch, scratch, scratch, scratch
  static constexpr int kSlots = 5;
  static constexpr int kFirstLength = 1;
  static constexpr int kSums = 5;
  static constexpr int kTerms = 5;

  struct Coefficients {
    float eps;
    float factor;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double axis0_length = tensor.length(kFirstLength + 0);
    const double eps = tensor.option(7);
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

struct SgdpProjectsStage2 : StageDefaults {
  static constexpr const char* kId = "sgdp_projects_2_12a00db74b0c";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis0
  static constexpr unsigned kReads = 0b1100;  // scratch, scratch
  static constexpr unsigned kWrites = 0b10000;  // scratch
  static constexpr int kSlots = 5;
  static constexpr int kFirstLength = 1;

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

struct SgdpProjectsStage3 : StageDefaults {
  static constexpr const char* kId = "sgdp_projects_3_12a00db74b0c";
  static constexpr Walk kWalk = Walk::kTiles;  // over the elements
  static constexpr unsigned kReads = 0b111;  // param, grad, momentum
  static constexpr unsigned kWrites = 0b101;  // param, momentum
  static constexpr unsigned kHoldsSigned = 0b100;  // momentum
  static constexpr int kSlots = 3;
  static constexpr int kFirstLength = 1;
  static constexpr int kLineInputs = 1;
  static constexpr int kFirstOperand = 4;
  static constexpr unsigned kRowOperands = 0b1;

  struct Coefficients {
    float momentum;
    float grad_factor;
    float factor;
    bool has_nesterov;
    bool invariant;
    float factor_2;
    bool has_nesterov_2;
    float factor_3;
    float lr;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double max_grad_norm = tensor.option(1);
    const double grad_norm = tensor.grad_norm();
    const double tensor_grad_norm = tensor.tensor_grad_norm();
    const double max_tensor_grad_norm = tensor.option(3);
    const double maximize = tensor.option(2);
    const double grad_scale = tensor.option(0);
    const double momentum = tensor.option(4);
    const double dampening = tensor.option(5);
    const double nesterov = tensor.option(6);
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
    const double weight_decay = tensor.option(9);
    const double wd_ratio = tensor.option(10);
    const double decay = weight_decay * select(invariant, wd_ratio, 1.0);
    const double lr = tensor.option(11);
    k.momentum = float(momentum);
    k.grad_factor = float(grad_factor);
    k.factor = float(1.0 - dampening);
    k.has_nesterov = nesterov != 0.0;
    k.invariant = invariant;
    k.factor_2 = float(1.0 - dampening);
    k.has_nesterov_2 = nesterov != 0.0;
    k.factor_3 = float(1.0 - lr * decay / (1.0 - momentum));
    k.lr = float(lr);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats* lines, Floats*) {
    const Floats momentum = x[2];
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats b = k.momentum * momentum + k.factor * scaled_grad;
    const Floats d = select(k.has_nesterov, scaled_grad + k.momentum * b, b);
    const Floats param = x[0];
    const Floats d_2 = select(k.invariant, d - lines[0] * param, d);
    const Floats new_momentum = select(k.has_nesterov_2, k.momentum * momentum + k.factor_2 * scaled_grad, d_2);
    const Floats new_param = k.factor_3 * param - k.lr * d_2;
    x[0] = new_param;
    x[2] = new_momentum;
  }
};

using SgdpProjectsStages = List<
    SgdpProjectsStage0,
    SgdpProjectsStage1,
    SgdpProjectsStage2,
    SgdpProjectsStage3>;

struct SgdpWithNormsStage0 : StageDefaults {
  static constexpr const char* kId = "sgdp_with_norms_0_286e186d5d04";
  static constexpr unsigned kReads = 0b111;  // param, grad, momentum
  static constexpr unsigned kWrites = 0b101;  // param, momentum
  static constexpr unsigned kHoldsSigned = 0b100;  // momentum
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 3;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
    float momentum;
    float grad_factor;
    float factor;
    bool has_nesterov;
    float factor_2;
    bool has_nesterov_2;
    float factor_3;
    float lr;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double momentum = tensor.option(4);
    const double dampening = tensor.option(5);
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
    const double nesterov = tensor.option(6);
    const double weight_decay = tensor.option(7);
    const double lr = tensor.option(8);
    k.momentum = float(momentum);
    k.grad_factor = float(grad_factor);
    k.factor = float(1.0 - dampening);
    k.has_nesterov = nesterov != 0.0;
    k.factor_2 = float(1.0 - dampening);
    k.has_nesterov_2 = nesterov != 0.0;
    k.factor_3 = float(1.0 - lr * weight_decay / (1.0 - momentum));
    k.lr = float(lr);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats momentum = x[2];
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats b = k.momentum * momentum + k.factor * scaled_grad;
    const Floats d = select(k.has_nesterov, scaled_grad + k.momentum * b, b);
    const Floats new_momentum = select(k.has_nesterov_2, k.momentum * momentum + k.factor_2 * scaled_grad, d);
    const Floats param = x[0];
    const Floats new_param = k.factor_3 * param - k.lr * d;
    const Floats update = new_param - param;
    x[0] = new_param;
    x[2] = new_momentum;
    terms[0] = new_param * new_param;
    terms[1] = update * update;
  }
};

struct SgdpProjectsWithNormsStage3 : StageDefaults {
  static constexpr const char* kId = "sgdp_projects_with_norms_3_b8dac7eaff3a";
  static constexpr Walk kWalk = Walk::kTiles;  // over the elements
  static constexpr unsigned kReads = 0b111;  // param, grad, momentum
  static constexpr unsigned kWrites = 0b101;  // param, momentum
  static constexpr unsigned kHoldsSigned = 0b100;  // momentum
  static constexpr int kSlots = 3;
  static constexpr int kFirstLength = 1;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 2;
  static constexpr int kLineInputs = 1;
  static constexpr int kFirstOperand = 4;
  static constexpr unsigned kRowOperands = 0b1;
  static constexpr bool kIsRare = true;

  struct Coefficients {
    float momentum;
    float grad_factor;
    float factor;
    bool has_nesterov;
    bool invariant;
    float factor_2;
    bool has_nesterov_2;
    float factor_3;
    float lr;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double max_grad_norm = tensor.option(1);
    const double grad_norm = tensor.grad_norm();
    const double tensor_grad_norm = tensor.tensor_grad_norm();
    const double max_tensor_grad_norm = tensor.option(3);
    const double maximize = tensor.option(2);
    const double grad_scale = tensor.option(0);
    const double momentum = tensor.option(4);
    const double dampening = tensor.option(5);
    const double nesterov = tensor.option(6);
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
    const double weight_decay = tensor.option(9);
    const double wd_ratio = tensor.option(10);
    const double decay = weight_decay * select(invariant, wd_ratio, 1.0);
    const double lr = tensor.option(11);
    k.momentum = float(momentum);
    k.grad_factor = float(grad_factor);
    k.factor = float(1.0 - dampening);
    k.has_nesterov = nesterov != 0.0;
    k.invariant = invariant;
    k.factor_2 = float(1.0 - dampening);
    k.has_nesterov_2 = nesterov != 0.0;
    k.factor_3 = float(1.0 - lr * decay / (1.0 - momentum));
    k.lr = float(lr);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats* lines, Floats* terms) {
    const Floats momentum = x[2];
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats b = k.momentum * momentum + k.factor * scaled_grad;
    const Floats d = select(k.has_nesterov, scaled_grad + k.momentum * b, b);
    const Floats param = x[0];
    const Floats d_2 = select(k.invariant, d - lines[0] * param, d);
    const Floats new_momentum = select(k.has_nesterov_2, k.momentum * momentum + k.factor_2 * scaled_grad, d_2);
    const Floats new_param = k.factor_3 * param - k.lr * d_2;
    const Floats update = new_param - param;
    x[0] = new_param;
    x[2] = new_momentum;
    terms[0] = new_param * new_param;
    terms[1] = update * update;
  }
};

using SgdpProjectsWithNormsStages = List<
    SgdpProjectsStage0,
    SgdpProjectsStage1,
    SgdpProjectsStage2,
    SgdpProjectsWithNormsStage3>;

}  // namespace fusedopt
