// Generated from fusedopt.optim.lion.LionRule by `make generate`. Do not edit.
#pragma once

#include "core/stage.h"

namespace fusedopt {

struct LionStage0 : StageDefaults {
  static constexpr const char* kId = "lion_0_882b8f715be3";
  static constexpr unsigned kReads = 0b111;  // param, grad, exp_avg
  static constexpr unsigned kWrites = 0b101;  // param, exp_avg
  static constexpr unsigned kHoldsSigned = 0b100;  // exp_avg
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 3;

  struct Coefficients {
    float grad_factor;
    float beta1;
    float gain;
    float lr;
    float factor;
    float beta2;
    float gain_2;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double lr = tensor.option(4);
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
    const double beta1 = tensor.option(5);
    const double gain = 1.0 - beta1;
    const double corrected_weight_decay = tensor.option(6);
    const double max_lr_snapshot = tensor.option(7);
    const double decay_rate = select(corrected_weight_decay != 0.0, lr * lr / max_lr_snapshot, lr);
    const double weight_decay = tensor.option(8);
    const double beta2 = tensor.option(9);
    const double gain_2 = 1.0 - beta2;
    k.grad_factor = float(grad_factor);
    k.beta1 = float(beta1);
    k.gain = float(gain);
    k.lr = float(lr);
    k.factor = float(1.0 - decay_rate * weight_decay);
    k.beta2 = float(beta2);
    k.gain_2 = float(gain_2);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats exp_avg = x[2];
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats shared = k.beta1 * exp_avg + k.gain * scaled_grad;
    const Floats move = k.lr * select(float(0.0) < shared, splat(float(1.0)), select(shared < float(0.0), splat(float(-1.0)), shared));
    const Floats param = x[0];
    const Floats new_param = k.factor * param - move;
    const Floats new_exp_avg = k.beta2 * exp_avg + k.gain_2 * scaled_grad;
    x[0] = new_param;
    x[2] = new_exp_avg;
  }
};

struct LionCautionStage0 : StageDefaults {
  static constexpr const char* kId = "lion_caution_0_2f08fcebf1fc";
  static constexpr unsigned kReads = 0b110;  // grad, exp_avg
  static constexpr unsigned kHoldsSigned = 0b100;  // exp_avg
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 3;
  static constexpr int kFirstLength = 1;
  static constexpr int kSums = 1;
  static constexpr int kTerms = 1;

  struct Coefficients {
    float grad_factor;
    float beta1;
    float gain;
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
    k.grad_factor = float(grad_factor);
    k.beta1 = float(beta1);
    k.gain = float(gain);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats exp_avg = x[2];
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats shared = k.beta1 * exp_avg + k.gain * scaled_grad;
    terms[0] = select(float(0.0) < select(float(0.0) < shared, splat(float(1.0)), select(shared < float(0.0), splat(float(-1.0)), shared)) * scaled_grad, splat(float(1.0)), splat(float(0.0)));
  }
};

struct LionCautionStage1 : StageDefaults {
  static constexpr const char* kId = "lion_caution_1_2f08fcebf1fc";
  static constexpr unsigned kReads = 0b111;  // param, grad, exp_avg
  static constexpr unsigned kWrites = 0b101;  // param, exp_avg
  static constexpr unsigned kHoldsSigned = 0b100;  // exp_avg
  static constexpr int kSlots = 3;
  static constexpr int kFirstLength = 1;

  struct Coefficients {
    float grad_factor;
    float beta1;
    float gain;
    float gain_2;
    float factor;
    float factor_2;
    float beta2;
    float gain_3;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double max_grad_norm = tensor.option(1);
    const double grad_norm = tensor.grad_norm();
    const double tensor_grad_norm = tensor.tensor_grad_norm();
    const double max_tensor_grad_norm = tensor.option(3);
    const double maximize = tensor.option(2);
    const double grad_scale = tensor.option(0);
    const double beta1 = tensor.option(4);
    const double tensor_length = tensor.length(kFirstLength + 0);
    const double value = tensor.sum(0);
    const double share = value / tensor_length;
    const double lr = tensor.option(5);
    const double padded_norm = grad_norm + 1e-06;
    const double clip = select(max_grad_norm != 0.0, select(padded_norm <= max_grad_norm, 1.0, max_grad_norm / padded_norm), 1.0);
    const double padded_norm_2 = tensor_grad_norm + 1e-06;
    const double own_clip = select(padded_norm_2 <= max_tensor_grad_norm, 1.0, max_tensor_grad_norm / padded_norm_2);
    const double clip_2 = select(max_tensor_grad_norm != 0.0, select((own_clip < clip) || (own_clip != own_clip), own_clip, clip), clip);
    const double grad_factor = select(maximize != 0.0, clip_2 * -1.0, clip_2) / grad_scale;
    const double gain = 1.0 - beta1;
    const double gain_2 = 1.0 - beta1;
    const double corrected_weight_decay = tensor.option(6);
    const double max_lr_snapshot = tensor.option(7);
    const double decay_rate = select(corrected_weight_decay != 0.0, lr * lr / max_lr_snapshot, lr);
    const double weight_decay = tensor.option(8);
    const double beta2 = tensor.option(9);
    const double gain_3 = 1.0 - beta2;
    k.grad_factor = float(grad_factor);
    k.beta1 = float(beta1);
    k.gain = float(gain);
    k.gain_2 = float(gain_2);
    k.factor = float(lr / select((0.001 < share) || (share != share), share, 0.001));
    k.factor_2 = float(1.0 - decay_rate * weight_decay);
    k.beta2 = float(beta2);
    k.gain_3 = float(gain_3);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats exp_avg = x[2];
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats shared = k.beta1 * exp_avg + k.gain * scaled_grad;
    const Floats shared_2 = k.beta1 * exp_avg + k.gain_2 * scaled_grad;
    const Floats move = k.factor * (select(float(0.0) < shared, splat(float(1.0)), select(shared < float(0.0), splat(float(-1.0)), shared)) * select(float(0.0) < select(float(0.0) < shared_2, splat(float(1.0)), select(shared_2 < float(0.0), splat(float(-1.0)), shared_2)) * scaled_grad, splat(float(1.0)), splat(float(0.0))));
    const Floats param = x[0];
    const Floats new_param = k.factor_2 * param - move;
    const Floats new_exp_avg = k.beta2 * exp_avg + k.gain_3 * scaled_grad;
    x[0] = new_param;
    x[2] = new_exp_avg;
  }
};

struct LionWithNormsStage0 : StageDefaults {
  static constexpr const char* kId = "lion_with_norms_0_7273e9b7ca48";
  static constexpr unsigned kReads = 0b111;  // param, grad, exp_avg
  static constexpr unsigned kWrites = 0b101;  // param, exp_avg
  static constexpr unsigned kHoldsSigned = 0b100;  // exp_avg
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 3;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
    float grad_factor;
    float beta1;
    float gain;
    float lr;
    float factor;
    float beta2;
    float gain_2;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double lr = tensor.option(4);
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
    const double beta1 = tensor.option(5);
    const double gain = 1.0 - beta1;
    const double corrected_weight_decay = tensor.option(6);
    const double max_lr_snapshot = tensor.option(7);
    const double decay_rate = select(corrected_weight_decay != 0.0, lr * lr / max_lr_snapshot, lr);
    const double weight_decay = tensor.option(8);
    const double beta2 = tensor.option(9);
    const double gain_2 = 1.0 - beta2;
    k.grad_factor = float(grad_factor);
    k.beta1 = float(beta1);
    k.gain = float(gain);
    k.lr = float(lr);
    k.factor = float(1.0 - decay_rate * weight_decay);
    k.beta2 = float(beta2);
    k.gain_2 = float(gain_2);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats exp_avg = x[2];
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats shared = k.beta1 * exp_avg + k.gain * scaled_grad;
    const Floats move = k.lr * select(float(0.0) < shared, splat(float(1.0)), select(shared < float(0.0), splat(float(-1.0)), shared));
    const Floats param = x[0];
    const Floats new_param = k.factor * param - move;
    const Floats new_exp_avg = k.beta2 * exp_avg + k.gain_2 * scaled_grad;
    const Floats update = new_param - param;
    x[0] = new_param;
    x[2] = new_exp_avg;
    terms[0] = new_param * new_param;
    terms[1] = update * update;
  }
};

struct LionCautionWithNormsStage1 : StageDefaults {
  static constexpr const char* kId = "lion_caution_with_norms_1_dc6e5f24f9e9";
  static constexpr unsigned kReads = 0b111;  // param, grad, exp_avg
  static constexpr unsigned kWrites = 0b101;  // param, exp_avg
  static constexpr unsigned kHoldsSigned = 0b100;  // exp_avg
  static constexpr int kSlots = 3;
  static constexpr int kFirstLength = 1;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
    float grad_factor;
    float beta1;
    float gain;
    float gain_2;
    float factor;
    float factor_2;
    float beta2;
    float gain_3;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double max_grad_norm = tensor.option(1);
    const double grad_norm = tensor.grad_norm();
    const double tensor_grad_norm = tensor.tensor_grad_norm();
    const double max_tensor_grad_norm = tensor.option(3);
    const double maximize = tensor.option(2);
    const double grad_scale = tensor.option(0);
    const double beta1 = tensor.option(4);
    const double tensor_length = tensor.length(kFirstLength + 0);
    const double value = tensor.sum(0);
    const double share = value / tensor_length;
    const double lr = tensor.option(5);
    const double padded_norm = grad_norm + 1e-06;
    const double clip = select(max_grad_norm != 0.0, select(padded_norm <= max_grad_norm, 1.0, max_grad_norm / padded_norm), 1.0);
    const double padded_norm_2 = tensor_grad_norm + 1e-06;
    const double own_clip = select(padded_norm_2 <= max_tensor_grad_norm, 1.0, max_tensor_grad_norm / padded_norm_2);
    const double clip_2 = select(max_tensor_grad_norm != 0.0, select((own_clip < clip) || (own_clip != own_clip), own_clip, clip), clip);
    const double grad_factor = select(maximize != 0.0, clip_2 * -1.0, clip_2) / grad_scale;
    const double gain = 1.0 - beta1;
    const double gain_2 = 1.0 - beta1;
    const double corrected_weight_decay = tensor.option(6);
    const double max_lr_snapshot = tensor.option(7);
    const double decay_rate = select(corrected_weight_decay != 0.0, lr * lr / max_lr_snapshot, lr);
    const double weight_decay = tensor.option(8);
    const double beta2 = tensor.option(9);
    const double gain_3 = 1.0 - beta2;
    k.grad_factor = float(grad_factor);
    k.beta1 = float(beta1);
    k.gain = float(gain);
    k.gain_2 = float(gain_2);
    k.factor = float(lr / select((0.001 < share) || (share != share), share, 0.001));
    k.factor_2 = float(1.0 - decay_rate * weight_decay);
    k.beta2 = float(beta2);
    k.gain_3 = float(gain_3);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats exp_avg = x[2];
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats shared = k.beta1 * exp_avg + k.gain * scaled_grad;
    const Floats shared_2 = k.beta1 * exp_avg + k.gain_2 * scaled_grad;
    const Floats move = k.factor * (select(float(0.0) < shared, splat(float(1.0)), select(shared < float(0.0), splat(float(-1.0)), shared)) * select(float(0.0) < select(float(0.0) < shared_2, splat(float(1.0)), select(shared_2 < float(0.0), splat(float(-1.0)), shared_2)) * scaled_grad, splat(float(1.0)), splat(float(0.0))));
    const Floats param = x[0];
    const Floats new_param = k.factor_2 * param - move;
    const Floats new_exp_avg = k.beta2 * exp_avg + k.gain_3 * scaled_grad;
    const Floats update = new_param - param;
    x[0] = new_param;
    x[2] = new_exp_avg;
    terms[0] = new_param * new_param;
    terms[1] = update * update;
  }
};

}  // namespace fusedopt
