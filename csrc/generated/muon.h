// Generated from fusedopt.optim.muon.MuonRule by `make generate`. Do not edit.
#pragma once

#include "core/stage.h"

namespace fusedopt {

struct MuonStage0 : StageDefaults {
  static constexpr const char* kId = "muon_0_10fc195f9283";
  static constexpr unsigned kReads = 0b110;  // grad, momentum_buffer
  static constexpr unsigned kWrites = 0b100;  // momentum_buffer
  static constexpr unsigned kBf16Scratch = 0b1000;  // transformed
  static constexpr unsigned kHoldsSigned = 0b100;  // momentum_buffer
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 4;
  static constexpr int kFirstLength = 2;
  static constexpr int kSums = 1;
  static constexpr int kTerms = 1;

  struct Coefficients {
    float grad_factor;
    float momentum;
    float gain;
    float gain_2;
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
    const double gain = 1.0 - momentum;
    const double nesterov = tensor.option(5);
    const double gain_2 = 1.0 - momentum;
    k.grad_factor = float(grad_factor);
    k.momentum = float(momentum);
    k.gain = float(gain);
    k.gain_2 = float(gain_2);
    k.has_nesterov = nesterov != 0.0;
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats momentum_buffer = x[2];
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats new_momentum_buffer = k.momentum * momentum_buffer + k.gain * scaled_grad;
    const Floats shared = select(k.has_nesterov, k.momentum * new_momentum_buffer + k.gain_2 * scaled_grad, new_momentum_buffer);
    x[2] = new_momentum_buffer;
    terms[0] = shared * shared;
  }
};

struct MuonStage1 : StageDefaults {
  static constexpr const char* kId = "muon_1_10fc195f9283";
  static constexpr unsigned kReads = 0b110;  // grad, momentum_buffer
  static constexpr unsigned kWrites = 0b1000;  // transformed
  static constexpr unsigned kBf16Scratch = 0b1000;  // transformed
  static constexpr unsigned kHoldsSigned = 0b100;  // momentum_buffer
  static constexpr int kSlots = 4;
  static constexpr int kFirstLength = 2;

  struct Coefficients {
    float grad_factor;
    float momentum;
    float gain;
    bool has_nesterov;
    float factor;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double max_grad_norm = tensor.option(1);
    const double grad_norm = tensor.grad_norm();
    const double tensor_grad_norm = tensor.tensor_grad_norm();
    const double max_tensor_grad_norm = tensor.option(3);
    const double maximize = tensor.option(2);
    const double grad_scale = tensor.option(0);
    const double momentum = tensor.option(4);
    const double nesterov = tensor.option(5);
    const double value = tensor.sum(0);
    const double size = root(value);
    const double padded_norm = grad_norm + 1e-06;
    const double clip = select(max_grad_norm != 0.0, select(padded_norm <= max_grad_norm, 1.0, max_grad_norm / padded_norm), 1.0);
    const double padded_norm_2 = tensor_grad_norm + 1e-06;
    const double own_clip = select(padded_norm_2 <= max_tensor_grad_norm, 1.0, max_tensor_grad_norm / padded_norm_2);
    const double clip_2 = select(max_tensor_grad_norm != 0.0, select((own_clip < clip) || (own_clip != own_clip), own_clip, clip), clip);
    const double grad_factor = select(maximize != 0.0, clip_2 * -1.0, clip_2) / grad_scale;
    const double gain = 1.0 - momentum;
    const double least_norm = tensor.option(6);
    k.grad_factor = float(grad_factor);
    k.momentum = float(momentum);
    k.gain = float(gain);
    k.has_nesterov = nesterov != 0.0;
    k.factor = float(select((least_norm < size) || (size != size), size, least_norm));
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats momentum_buffer = x[2];
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats new_transformed = select(k.has_nesterov, k.momentum * momentum_buffer + k.gain * scaled_grad, momentum_buffer) / k.factor;
    x[3] = new_transformed;
  }
};

struct MuonStage2 : StageDefaults {
  static constexpr const char* kId = "muon_2_10fc195f9283";
  static constexpr unsigned kReads = 0b1001;  // param, transformed
  static constexpr unsigned kWrites = 0b1;  // param
  static constexpr unsigned kBf16Scratch = 0b1000;  // transformed
  static constexpr unsigned kHoldsSigned = 0b100;  // momentum_buffer
  static constexpr int kSlots = 4;
  static constexpr int kFirstLength = 2;

  struct Coefficients {
    float factor;
    float factor_2;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double axis0_length = tensor.length(kFirstLength + 0);
    const double tensor_length = tensor.length(kFirstLength + 1);
    const double rows = tensor_length / axis0_length;
    const double is_unclamped = tensor.option(7);
    const double shared = rows / axis0_length;
    const double aspect = select(is_unclamped != 0.0, rows / axis0_length, select((1.0 < shared) || (shared != shared), shared, 1.0));
    const double matches_adamw = tensor.option(8);
    const double adjustment = select(matches_adamw != 0.0, 0.2 * root(select((axis0_length < rows) || (rows != rows), rows, axis0_length)), root(aspect));
    const double lr = tensor.option(9);
    const double weight_decay = tensor.option(10);
    k.factor = float(1.0 - lr * weight_decay);
    k.factor_2 = float(lr * adjustment);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats transformed = x[3];
    const Floats param = x[0];
    const Floats new_param = k.factor * param - k.factor_2 * transformed;
    x[0] = new_param;
  }
};

struct MuonStackedStage0 : StageDefaults {
  static constexpr const char* kId = "muon_stacked_0_8d1eb6d3bf73";
  static constexpr Walk kWalk = Walk::kTiles;  // over the elements
  static constexpr unsigned kReads = 0b110;  // grad, momentum_buffer
  static constexpr unsigned kWrites = 0b100;  // momentum_buffer
  static constexpr unsigned kBf16Scratch = 0b1000;  // transformed
  static constexpr unsigned kHoldsSigned = 0b100;  // momentum_buffer
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 4;
  static constexpr int kFirstLength = 2;
  static constexpr int kTerms = 1;
  static constexpr unsigned kRowOperands = 0b1;

  struct Coefficients {
    float grad_factor;
    float momentum;
    float gain;
    float gain_2;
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
    const double gain = 1.0 - momentum;
    const double nesterov = tensor.option(5);
    const double gain_2 = 1.0 - momentum;
    k.grad_factor = float(grad_factor);
    k.momentum = float(momentum);
    k.gain = float(gain);
    k.gain_2 = float(gain_2);
    k.has_nesterov = nesterov != 0.0;
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats momentum_buffer = x[2];
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats new_momentum_buffer = k.momentum * momentum_buffer + k.gain * scaled_grad;
    const Floats shared = select(k.has_nesterov, k.momentum * new_momentum_buffer + k.gain_2 * scaled_grad, new_momentum_buffer);
    x[2] = new_momentum_buffer;
    terms[0] = shared * shared;
  }
};

struct MuonStackedStage1 : StageDefaults {
  static constexpr const char* kId = "muon_stacked_1_8d1eb6d3bf73";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis0
  static constexpr unsigned kReads = 0b1;  // scratch
  static constexpr unsigned kWrites = 0b10;  // scratch
  static constexpr int kSlots = 2;
  static constexpr int kFirstLength = 2;

  struct Coefficients {
    float least_norm;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double least_norm = tensor.option(6);
    k.least_norm = float(least_norm);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats value = x[0];
    const Floats size = root(value);
    x[1] = select((k.least_norm < size) || (size != size), size, splat(k.least_norm));
  }
};

struct MuonStackedStage2 : StageDefaults {
  static constexpr const char* kId = "muon_stacked_2_8d1eb6d3bf73";
  static constexpr Walk kWalk = Walk::kTiles;  // over the elements
  static constexpr unsigned kReads = 0b110;  // grad, momentum_buffer
  static constexpr unsigned kWrites = 0b1000;  // transformed
  static constexpr unsigned kBf16Scratch = 0b1000;  // transformed
  static constexpr unsigned kHoldsSigned = 0b100;  // momentum_buffer
  static constexpr int kSlots = 4;
  static constexpr int kFirstLength = 2;
  static constexpr int kLineInputs = 1;
  static constexpr int kFirstOperand = 1;
  static constexpr unsigned kRowOperands = 0b1;

  struct Coefficients {
    float grad_factor;
    float momentum;
    float gain;
    bool has_nesterov;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double max_grad_norm = tensor.option(1);
    const double grad_norm = tensor.grad_norm();
    const double tensor_grad_norm = tensor.tensor_grad_norm();
    const double max_tensor_grad_norm = tensor.option(3);
    const double maximize = tensor.option(2);
    const double grad_scale = tensor.option(0);
    const double momentum = tensor.option(4);
    const double nesterov = tensor.option(5);
    const double padded_norm = grad_norm + 1e-06;
    const double clip = select(max_grad_norm != 0.0, select(padded_norm <= max_grad_norm, 1.0, max_grad_norm / padded_norm), 1.0);
    const double padded_norm_2 = tensor_grad_norm + 1e-06;
    const double own_clip = select(padded_norm_2 <= max_tensor_grad_norm, 1.0, max_tensor_grad_norm / padded_norm_2);
    const double clip_2 = select(max_tensor_grad_norm != 0.0, select((own_clip < clip) || (own_clip != own_clip), own_clip, clip), clip);
    const double grad_factor = select(maximize != 0.0, clip_2 * -1.0, clip_2) / grad_scale;
    const double gain = 1.0 - momentum;
    k.grad_factor = float(grad_factor);
    k.momentum = float(momentum);
    k.gain = float(gain);
    k.has_nesterov = nesterov != 0.0;
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats* lines, Floats*) {
    const Floats momentum_buffer = x[2];
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats new_transformed = select(k.has_nesterov, k.momentum * momentum_buffer + k.gain * scaled_grad, momentum_buffer) / lines[0];
    x[3] = new_transformed;
  }
};

struct MuonStackedStage3 : StageDefaults {
  static constexpr const char* kId = "muon_stacked_3_8d1eb6d3bf73";
  static constexpr unsigned kReads = 0b1001;  // param, transformed
  static constexpr unsigned kWrites = 0b1;  // param
  static constexpr unsigned kBf16Scratch = 0b1000;  // transformed
  static constexpr unsigned kHoldsSigned = 0b100;  // momentum_buffer
  static constexpr int kSlots = 4;
  static constexpr int kFirstLength = 2;

  struct Coefficients {
    float factor;
    float factor_2;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double rows_length = tensor.length(kFirstLength + 0);
    const double columns_length = tensor.length(kFirstLength + 1);
    const double is_unclamped = tensor.option(7);
    const double shared = columns_length / rows_length;
    const double aspect = select(is_unclamped != 0.0, columns_length / rows_length, select((1.0 < shared) || (shared != shared), shared, 1.0));
    const double matches_adamw = tensor.option(8);
    const double adjustment = select(matches_adamw != 0.0, 0.2 * root(select((rows_length < columns_length) || (columns_length != columns_length), columns_length, rows_length)), root(aspect));
    const double lr = tensor.option(9);
    const double weight_decay = tensor.option(10);
    k.factor = float(1.0 - lr * weight_decay);
    k.factor_2 = float(lr * adjustment);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats transformed = x[3];
    const Floats param = x[0];
    const Floats new_param = k.factor * param - k.factor_2 * transformed;
    x[0] = new_param;
  }
};

using MuonStackedStages = List<
    MuonStackedStage0,
    MuonStackedStage1,
    MuonStackedStage2,
    MuonStackedStage3>;

struct MuonWithNormsStage2 : StageDefaults {
  static constexpr const char* kId = "muon_with_norms_2_511512f6d17e";
  static constexpr unsigned kReads = 0b1001;  // param, transformed
  static constexpr unsigned kWrites = 0b1;  // param
  static constexpr unsigned kBf16Scratch = 0b1000;  // transformed
  static constexpr unsigned kHoldsSigned = 0b100;  // momentum_buffer
  static constexpr int kSlots = 4;
  static constexpr int kFirstLength = 2;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 2;

  struct Coefficients {
    float factor;
    float factor_2;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double axis0_length = tensor.length(kFirstLength + 0);
    const double tensor_length = tensor.length(kFirstLength + 1);
    const double rows = tensor_length / axis0_length;
    const double is_unclamped = tensor.option(7);
    const double shared = rows / axis0_length;
    const double aspect = select(is_unclamped != 0.0, rows / axis0_length, select((1.0 < shared) || (shared != shared), shared, 1.0));
    const double matches_adamw = tensor.option(8);
    const double adjustment = select(matches_adamw != 0.0, 0.2 * root(select((axis0_length < rows) || (rows != rows), rows, axis0_length)), root(aspect));
    const double lr = tensor.option(9);
    const double weight_decay = tensor.option(10);
    k.factor = float(1.0 - lr * weight_decay);
    k.factor_2 = float(lr * adjustment);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats transformed = x[3];
    const Floats param = x[0];
    const Floats new_param = k.factor * param - k.factor_2 * transformed;
    const Floats update = new_param - param;
    x[0] = new_param;
    terms[0] = new_param * new_param;
    terms[1] = update * update;
  }
};

struct MuonStackedWithNormsStage3 : StageDefaults {
  static constexpr const char* kId = "muon_stacked_with_norms_3_8f43a5da9a56";
  static constexpr unsigned kReads = 0b1001;  // param, transformed
  static constexpr unsigned kWrites = 0b1;  // param
  static constexpr unsigned kBf16Scratch = 0b1000;  // transformed
  static constexpr unsigned kHoldsSigned = 0b100;  // momentum_buffer
  static constexpr int kSlots = 4;
  static constexpr int kFirstLength = 2;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 2;

  struct Coefficients {
    float factor;
    float factor_2;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double rows_length = tensor.length(kFirstLength + 0);
    const double columns_length = tensor.length(kFirstLength + 1);
    const double is_unclamped = tensor.option(7);
    const double shared = columns_length / rows_length;
    const double aspect = select(is_unclamped != 0.0, columns_length / rows_length, select((1.0 < shared) || (shared != shared), shared, 1.0));
    const double matches_adamw = tensor.option(8);
    const double adjustment = select(matches_adamw != 0.0, 0.2 * root(select((rows_length < columns_length) || (columns_length != columns_length), columns_length, rows_length)), root(aspect));
    const double lr = tensor.option(9);
    const double weight_decay = tensor.option(10);
    k.factor = float(1.0 - lr * weight_decay);
    k.factor_2 = float(lr * adjustment);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats transformed = x[3];
    const Floats param = x[0];
    const Floats new_param = k.factor * param - k.factor_2 * transformed;
    const Floats update = new_param - param;
    x[0] = new_param;
    terms[0] = new_param * new_param;
    terms[1] = update * update;
  }
};

using MuonStackedWithNormsStages = List<
    MuonStackedStage0,
    MuonStackedStage1,
    MuonStackedStage2,
    MuonStackedWithNormsStage3>;

}  // namespace fusedopt
