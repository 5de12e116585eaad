// Generated from fusedopt.optim.madgrad.MadgradRule by `make generate`. Do not edit.
#pragma once

#include "core/stage.h"

namespace fusedopt {

struct MadgradStage0 : StageDefaults {
  static constexpr const char* kId = "madgrad_0_c4e5ccee85c0";
  static constexpr unsigned kReads = 0b1111;  // param, grad, grad_sum_sq, s
  static constexpr unsigned kWrites = 0b1101;  // param, grad_sum_sq, s
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 4;

  struct Coefficients {
    float grad_factor;
    float l2;
    bool has_l2;
    float shrink;
    float eps;
    float weight;
    bool test;
    float late_decay;
    bool has_late_decay;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double lr = tensor.option(4);
    const double shrink_first = tensor.option(5);
    const double eps = tensor.option(6);
    const double lr_2 = select((lr != 0.0) || (shrink_first != 0.0), lr + eps, 0.0);
    const double step = tensor.step();
    const double weight = lr_2 * root(step);
    const double weight_decay = tensor.option(7);
    const double shrink = select(shrink_first != 0.0, 1.0 - lr_2 * weight_decay, 1.0);
    const double decouple_decay = tensor.option(8);
    const double late_decay = select(decouple_decay != 0.0, lr_2 * -1.0 * weight_decay, 0.0);
    const double l2 = select((shrink_first != 0.0) || (decouple_decay != 0.0), 0.0, weight_decay);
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
    k.l2 = float(l2);
    k.has_l2 = l2 != 0.0;
    k.shrink = float(shrink);
    k.eps = float(eps);
    k.weight = float(weight);
    k.test = lr_2 == 0.0;
    k.late_decay = float(late_decay);
    k.has_late_decay = late_decay != 0.0;
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats param = x[0];
    const Floats g = select(k.has_l2, scaled_grad + k.l2 * param, scaled_grad);
    const Floats param_2 = k.shrink * param;
    const Floats grad_sum_sq = x[2];
    const Mask tiny = magnitude(grad_sum_sq) < float(1.262177448353619e-29);
    const Floats scaled = grad_sum_sq * select(tiny, splat(float(281474976710656.0)), splat(float(1.0)));
    const Floats third = magnitude(scaled) * float(0.3333333333333333);
    const Floats value = magnitude(scaled);
    const Floats pattern = float(1419910442.0) - bit_pattern(value) * float(0.3333333333333333);
    const Floats inverse = from_bit_pattern(pattern);
    const Floats inverse_2 = inverse * (float(1.3333333333333333) - third * inverse * (inverse * inverse));
    const Floats inverse_3 = inverse_2 * (float(1.3333333333333333) - third * inverse_2 * (inverse_2 * inverse_2));
    const Floats rough = scaled * (inverse_3 * inverse_3);
    const Floats cube_root = (rough + rough * float(0.6666666666666666) * (float(1.0) - magnitude(rough) * inverse_3)) * select(tiny, splat(float(1.52587890625e-05)), splat(float(1.0)));
    const Floats root_2 = select(third == float(HUGE_VAL), grad_sum_sq, cube_root) + k.eps;
    const Floats s = x[3];
    const Floats start = param_2 + select(root_2 == float(0.0), splat(float(0.0)), s / root_2);
    const Floats new_grad_sum_sq = grad_sum_sq + k.weight * g * g;
    const Floats new_s = s + k.weight * g;
    const Mask tiny_2 = magnitude(new_grad_sum_sq) < float(1.262177448353619e-29);
    const Floats scaled_2 = new_grad_sum_sq * select(tiny_2, splat(float(281474976710656.0)), splat(float(1.0)));
    const Floats third_2 = magnitude(scaled_2) * float(0.3333333333333333);
    const Floats value_2 = magnitude(scaled_2);
    const Floats pattern_2 = float(1419910442.0) - bit_pattern(value_2) * float(0.3333333333333333);
    const Floats inverse_4 = from_bit_pattern(pattern_2);
    const Floats inverse_5 = inverse_4 * (float(1.3333333333333333) - third_2 * inverse_4 * (inverse_4 * inverse_4));
    const Floats inverse_6 = inverse_5 * (float(1.3333333333333333) - third_2 * inverse_5 * (inverse_5 * inverse_5));
    const Floats rough_2 = scaled_2 * (inverse_6 * inverse_6);
    const Floats cube_root_2 = (rough_2 + rough_2 * float(0.6666666666666666) * (float(1.0) - magnitude(rough_2) * inverse_6)) * select(tiny_2, splat(float(1.52587890625e-05)), splat(float(1.0)));
    const Floats root_3 = select(third_2 == float(HUGE_VAL), new_grad_sum_sq, cube_root_2) + k.eps;
    const Floats averaged = start - select(root_3 == float(0.0), splat(float(0.0)), new_s / root_3);
    const Floats averaged_2 = select(k.test && (averaged == param_2), param_2, averaged);
    const Floats new_param = select(k.has_late_decay, averaged_2 + k.late_decay * param, averaged_2);
    x[0] = new_param;
    x[2] = new_grad_sum_sq;
    x[3] = new_s;
  }
};

struct MadgradMomentumStage0 : StageDefaults {
  static constexpr const char* kId = "madgrad_momentum_0_9eb7cdf08cb2";
  static constexpr unsigned kReads = 0b11111;  // param, grad, grad_sum_sq, s, x0
  static constexpr unsigned kWrites = 0b1101;  // param, grad_sum_sq, s
  static constexpr unsigned kWeightCopies = 0b10000;  // x0
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 5;

  struct Coefficients {
    float grad_factor;
    float l2;
    bool has_l2;
    float shrink;
    float weight;
    float eps;
    float momentum;
    float gain;
    bool test;
    float late_decay;
    bool has_late_decay;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double lr = tensor.option(4);
    const double shrink_first = tensor.option(5);
    const double eps = tensor.option(6);
    const double lr_2 = select((lr != 0.0) || (shrink_first != 0.0), lr + eps, 0.0);
    const double step = tensor.step();
    const double weight = lr_2 * root(step);
    const double weight_decay = tensor.option(7);
    const double shrink = select(shrink_first != 0.0, 1.0 - lr_2 * weight_decay, 1.0);
    const double decouple_decay = tensor.option(8);
    const double late_decay = select(decouple_decay != 0.0, lr_2 * -1.0 * weight_decay, 0.0);
    const double l2 = select((shrink_first != 0.0) || (decouple_decay != 0.0), 0.0, weight_decay);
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
    const double momentum = tensor.option(9);
    const double gain = 1.0 - momentum;
    k.grad_factor = float(grad_factor);
    k.l2 = float(l2);
    k.has_l2 = l2 != 0.0;
    k.shrink = float(shrink);
    k.weight = float(weight);
    k.eps = float(eps);
    k.momentum = float(momentum);
    k.gain = float(gain);
    k.test = lr_2 == 0.0;
    k.late_decay = float(late_decay);
    k.has_late_decay = late_decay != 0.0;
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats param = x[0];
    const Floats g = select(k.has_l2, scaled_grad + k.l2 * param, scaled_grad);
    const Floats param_2 = k.shrink * param;
    const Floats x0 = x[4];
    const Floats grad_sum_sq = x[2];
    const Floats new_grad_sum_sq = grad_sum_sq + k.weight * g * g;
    const Floats s = x[3];
    const Floats new_s = s + k.weight * g;
    const Mask tiny = magnitude(new_grad_sum_sq) < float(1.262177448353619e-29);
    const Floats scaled = new_grad_sum_sq * select(tiny, splat(float(281474976710656.0)), splat(float(1.0)));
    const Floats third = magnitude(scaled) * float(0.3333333333333333);
    const Floats value = magnitude(scaled);
    const Floats pattern = float(1419910442.0) - bit_pattern(value) * float(0.3333333333333333);
    const Floats inverse = from_bit_pattern(pattern);
    const Floats inverse_2 = inverse * (float(1.3333333333333333) - third * inverse * (inverse * inverse));
    const Floats inverse_3 = inverse_2 * (float(1.3333333333333333) - third * inverse_2 * (inverse_2 * inverse_2));
    const Floats rough = scaled * (inverse_3 * inverse_3);
    const Floats cube_root = (rough + rough * float(0.6666666666666666) * (float(1.0) - magnitude(rough) * inverse_3)) * select(tiny, splat(float(1.52587890625e-05)), splat(float(1.0)));
    const Floats root_2 = select(third == float(HUGE_VAL), new_grad_sum_sq, cube_root) + k.eps;
    const Floats z = x0 - select(root_2 == float(0.0), splat(float(0.0)), new_s / root_2);
    const Floats averaged = k.momentum * param_2 + k.gain * z;
    const Floats averaged_2 = select(k.test && (z == param_2), param_2, averaged);
    const Floats new_param = select(k.has_late_decay, averaged_2 + k.late_decay * param, averaged_2);
    x[0] = new_param;
    x[2] = new_grad_sum_sq;
    x[3] = new_s;
  }
};

struct MadgradWithNormsStage0 : StageDefaults {
  static constexpr const char* kId = "madgrad_with_norms_0_2a97cd3417dd";
  static constexpr unsigned kReads = 0b1111;  // param, grad, grad_sum_sq, s
  static constexpr unsigned kWrites = 0b1101;  // param, grad_sum_sq, s
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 4;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
    float grad_factor;
    float l2;
    bool has_l2;
    float shrink;
    float eps;
    float weight;
    bool test;
    float late_decay;
    bool has_late_decay;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double lr = tensor.option(4);
    const double shrink_first = tensor.option(5);
    const double eps = tensor.option(6);
    const double lr_2 = select((lr != 0.0) || (shrink_first != 0.0), lr + eps, 0.0);
    const double step = tensor.step();
    const double weight = lr_2 * root(step);
    const double weight_decay = tensor.option(7);
    const double shrink = select(shrink_first != 0.0, 1.0 - lr_2 * weight_decay, 1.0);
    const double decouple_decay = tensor.option(8);
    const double late_decay = select(decouple_decay != 0.0, lr_2 * -1.0 * weight_decay, 0.0);
    const double l2 = select((shrink_first != 0.0) || (decouple_decay != 0.0), 0.0, weight_decay);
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
    k.l2 = float(l2);
    k.has_l2 = l2 != 0.0;
    k.shrink = float(shrink);
    k.eps = float(eps);
    k.weight = float(weight);
    k.test = lr_2 == 0.0;
    k.late_decay = float(late_decay);
    k.has_late_decay = late_decay != 0.0;
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats param = x[0];
    const Floats g = select(k.has_l2, scaled_grad + k.l2 * param, scaled_grad);
    const Floats param_2 = k.shrink * param;
    const Floats grad_sum_sq = x[2];
    const Mask tiny = magnitude(grad_sum_sq) < float(1.262177448353619e-29);
    const Floats scaled = grad_sum_sq * select(tiny, splat(float(281474976710656.0)), splat(float(1.0)));
    const Floats third = magnitude(scaled) * float(0.3333333333333333);
    const Floats value = magnitude(scaled);
    const Floats pattern = float(1419910442.0) - bit_pattern(value) * float(0.3333333333333333);
    const Floats inverse = from_bit_pattern(pattern);
    const Floats inverse_2 = inverse * (float(1.3333333333333333) - third * inverse * (inverse * inverse));
    const Floats inverse_3 = inverse_2 * (float(1.3333333333333333) - third * inverse_2 * (inverse_2 * inverse_2));
    const Floats rough = scaled * (inverse_3 * inverse_3);
    const Floats cube_root = (rough + rough * float(0.6666666666666666) * (float(1.0) - magnitude(rough) * inverse_3)) * select(tiny, splat(float(1.52587890625e-05)), splat(float(1.0)));
    const Floats root_2 = select(third == float(HUGE_VAL), grad_sum_sq, cube_root) + k.eps;
    const Floats s = x[3];
    const Floats start = param_2 + select(root_2 == float(0.0), splat(float(0.0)), s / root_2);
    const Floats new_grad_sum_sq = grad_sum_sq + k.weight * g * g;
    const Floats new_s = s + k.weight * g;
    const Mask tiny_2 = magnitude(new_grad_sum_sq) < float(1.262177448353619e-29);
    const Floats scaled_2 = new_grad_sum_sq * select(tiny_2, splat(float(281474976710656.0)), splat(float(1.0)));
    const Floats third_2 = magnitude(scaled_2) * float(0.3333333333333333);
    const Floats value_2 = magnitude(scaled_2);
    const Floats pattern_2 = float(1419910442.0) - bit_pattern(value_2) * float(0.3333333333333333);
    const Floats inverse_4 = from_bit_pattern(pattern_2);
    const Floats inverse_5 = inverse_4 * (float(1.3333333333333333) - third_2 * inverse_4 * (inverse_4 * inverse_4));
    const Floats inverse_6 = inverse_5 * (float(1.3333333333333333) - third_2 * inverse_5 * (inverse_5 * inverse_5));
    const Floats rough_2 = scaled_2 * (inverse_6 * inverse_6);
    const Floats cube_root_2 = (rough_2 + rough_2 * float(0.6666666666666666) * (float(1.0) - magnitude(rough_2) * inverse_6)) * select(tiny_2, splat(float(1.52587890625e-05)), splat(float(1.0)));
    const Floats root_3 = select(third_2 == float(HUGE_VAL), new_grad_sum_sq, cube_root_2) + k.eps;
    const Floats averaged = start - select(root_3 == float(0.0), splat(float(0.0)), new_s / root_3);
    const Floats averaged_2 = select(k.test && (averaged == param_2), param_2, averaged);
    const Floats new_param = select(k.has_late_decay, averaged_2 + k.late_decay * param, averaged_2);
    const Floats update = new_param - param;
    x[0] = new_param;
    x[2] = new_grad_sum_sq;
    x[3] = new_s;
    terms[0] = new_param * new_param;
    terms[1] = update * update;
  }
};

struct MadgradMomentumWithNormsStage0 : StageDefaults {
  static constexpr const char* kId = "madgrad_momentum_with_norms_0_767762b632c2";
  static constexpr unsigned kReads = 0b11111;  // param, grad, grad_sum_sq, s, x0
  static constexpr unsigned kWrites = 0b1101;  // param, grad_sum_sq, s
  static constexpr unsigned kWeightCopies = 0b10000;  // x0
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 5;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
    float grad_factor;
    float l2;
    bool has_l2;
    float shrink;
    float weight;
    float eps;
    float momentum;
    float gain;
    bool test;
    float late_decay;
    bool has_late_decay;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double lr = tensor.option(4);
    const double shrink_first = tensor.option(5);
    const double eps = tensor.option(6);
    const double lr_2 = select((lr != 0.0) || (shrink_first != 0.0), lr + eps, 0.0);
    const double step = tensor.step();
    const double weight = lr_2 * root(step);
    const double weight_decay = tensor.option(7);
    const double shrink = select(shrink_first != 0.0, 1.0 - lr_2 * weight_decay, 1.0);
    const double decouple_decay = tensor.option(8);
    const double late_decay = select(decouple_decay != 0.0, lr_2 * -1.0 * weight_decay, 0.0);
    const double l2 = select((shrink_first != 0.0) || (decouple_decay != 0.0), 0.0, weight_decay);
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
    const double momentum = tensor.option(9);
    const double gain = 1.0 - momentum;
    k.grad_factor = float(grad_factor);
    k.l2 = float(l2);
    k.has_l2 = l2 != 0.0;
    k.shrink = float(shrink);
    k.weight = float(weight);
    k.eps = float(eps);
    k.momentum = float(momentum);
    k.gain = float(gain);
    k.test = lr_2 == 0.0;
    k.late_decay = float(late_decay);
    k.has_late_decay = late_decay != 0.0;
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats param = x[0];
    const Floats g = select(k.has_l2, scaled_grad + k.l2 * param, scaled_grad);
    const Floats param_2 = k.shrink * param;
    const Floats x0 = x[4];
    const Floats grad_sum_sq = x[2];
    const Floats new_grad_sum_sq = grad_sum_sq + k.weight * g * g;
    const Floats s = x[3];
    const Floats new_s = s + k.weight * g;
    const Mask tiny = magnitude(new_grad_sum_sq) < float(1.262177448353619e-29);
    const Floats scaled = new_grad_sum_sq * select(tiny, splat(float(281474976710656.0)), splat(float(1.0)));
    const Floats third = magnitude(scaled) * float(0.3333333333333333);
    const Floats value = magnitude(scaled);
    const Floats pattern = float(1419910442.0) - bit_pattern(value) * float(0.3333333333333333);
    const Floats inverse = from_bit_pattern(pattern);
    const Floats inverse_2 = inverse * (float(1.3333333333333333) - third * inverse * (inverse * inverse));
    const Floats inverse_3 = inverse_2 * (float(1.3333333333333333) - third * inverse_2 * (inverse_2 * inverse_2));
    const Floats rough = scaled * (inverse_3 * inverse_3);
    const Floats cube_root = (rough + rough * float(0.6666666666666666) * (float(1.0) - magnitude(rough) * inverse_3)) * select(tiny, splat(float(1.52587890625e-05)), splat(float(1.0)));
    const Floats root_2 = select(third == float(HUGE_VAL), new_grad_sum_sq, cube_root) + k.eps;
    const Floats z = x0 - select(root_2 == float(0.0), splat(float(0.0)), new_s / root_2);
    const Floats averaged = k.momentum * param_2 + k.gain * z;
    const Floats averaged_2 = select(k.test && (z == param_2), param_2, averaged);
    const Floats new_param = select(k.has_late_decay, averaged_2 + k.late_decay * param, averaged_2);
    const Floats update = new_param - param;
    x[0] = new_param;
    x[2] = new_grad_sum_sq;
    x[3] = new_s;
    terms[0] = new_param * new_param;
    terms[1] = update * update;
  }
};

}  // namespace fusedopt
