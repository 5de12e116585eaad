// Generated from fusedopt.optim.schedule_free.SgdScheduleFreeRule by `make generate`. Do not edit.
#pragma once

#include "core/stage.h"

namespace fusedopt {

struct SgdScheduleFreeStage0 : StageDefaults {
  static constexpr const char* kId = "sgd_schedule_free_0_9352ac74108b";
  static constexpr unsigned kReads = 0b111;  // param, grad, z
  static constexpr unsigned kWrites = 0b101;  // param, z
  static constexpr unsigned kWeightCopies = 0b100;  // z
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 3;
  static constexpr int kFirstScalar = 1;

  struct Coefficients {
    float grad_factor;
    float weight_decay;
    bool has_weight_decay;
    float share;
    float step_size;
    float new_scheduled_lr;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double lr = tensor.option(4);
    const double step = tensor.step();
    const double warmup_steps = tensor.option(5);
    const double new_scheduled_lr = lr * select(step < warmup_steps, step / warmup_steps, 1.0);
    const double lr_max = tensor.scalar(kFirstScalar + 1);
    const double new_lr_max = select((new_scheduled_lr < lr_max) || (lr_max != lr_max), lr_max, new_scheduled_lr);
    const double r = tensor.option(6);
    const double of_zero = select(0.0 < r, 0.0, select(r < 0.0, HUGE_VAL, 1.0));
    const double value = bit_pattern(step) * 2.220446049250313e-16 - 1023.0;
    const double exponent = value + 6755399441055744.0 - 6755399441055744.0;
    const double shared = select((-1022.0 < exponent) || (exponent != exponent), exponent, -1022.0);
    const double whole = select((shared < 1022.0) || (shared != shared), shared, 1022.0);
    const double whole_2 = whole * -1.0;
    const double pattern = (whole_2 + 1023.0) * 4503599627370496.0;
    const double mantissa = step * from_bit_pattern(pattern);
    const double ratio = (mantissa - 1.0) / (mantissa + 1.0);
    const double argument = ratio * ratio;
    const double horner = 0.047619047619047616 * argument + 0.05263157894736842;
    const double horner_2 = horner * argument + 0.058823529411764705;
    const double horner_3 = horner_2 * argument + 0.06666666666666667;
    const double horner_4 = horner_3 * argument + 0.07692307692307693;
    const double horner_5 = horner_4 * argument + 0.09090909090909091;
    const double horner_6 = horner_5 * argument + 0.1111111111111111;
    const double horner_7 = horner_6 * argument + 0.14285714285714285;
    const double horner_8 = horner_7 * argument + 0.2;
    const double horner_9 = horner_8 * argument + 0.3333333333333333;
    const double value_2 = r * (whole + 2.8853900817779268 * ratio * (horner_9 * argument + 1.0));
    const double shared_2 = select((-1022.0 < value_2) || (value_2 != value_2), value_2, -1022.0);
    const double bounded = select((shared_2 < 1022.0) || (shared_2 != shared_2), shared_2, 1022.0);
    const double whole_3 = select(bounded == bounded, bounded + 6755399441055744.0 - 6755399441055744.0, 0.0);
    const double argument_2 = (bounded - whole_3) * 0.6931471805599453;
    const double horner_10 = 2.08767569878681e-09 * argument_2 + 2.505210838544172e-08;
    const double horner_11 = horner_10 * argument_2 + 2.755731922398589e-07;
    const double horner_12 = horner_11 * argument_2 + 2.7557319223985893e-06;
    const double horner_13 = horner_12 * argument_2 + 2.48015873015873e-05;
    const double horner_14 = horner_13 * argument_2 + 0.0001984126984126984;
    const double horner_15 = horner_14 * argument_2 + 0.001388888888888889;
    const double horner_16 = horner_15 * argument_2 + 0.008333333333333333;
    const double horner_17 = horner_16 * argument_2 + 0.041666666666666664;
    const double horner_18 = horner_17 * argument_2 + 0.16666666666666666;
    const double horner_19 = horner_18 * argument_2 + 0.5;
    const double horner_20 = horner_19 * argument_2 + 1.0;
    const double pattern_2 = (whole_3 + 1023.0) * 4503599627370496.0;
    const double weight_lr_power = tensor.option(7);
    const double of_zero_2 = select(0.0 < weight_lr_power, 0.0, select(weight_lr_power < 0.0, HUGE_VAL, 1.0));
    const double value_3 = bit_pattern(new_lr_max) * 2.220446049250313e-16 - 1023.0;
    const double exponent_2 = value_3 + 6755399441055744.0 - 6755399441055744.0;
    const double shared_3 = select((-1022.0 < exponent_2) || (exponent_2 != exponent_2), exponent_2, -1022.0);
    const double whole_4 = select((shared_3 < 1022.0) || (shared_3 != shared_3), shared_3, 1022.0);
    const double whole_5 = whole_4 * -1.0;
    const double pattern_3 = (whole_5 + 1023.0) * 4503599627370496.0;
    const double mantissa_2 = new_lr_max * from_bit_pattern(pattern_3);
    const double ratio_2 = (mantissa_2 - 1.0) / (mantissa_2 + 1.0);
    const double argument_3 = ratio_2 * ratio_2;
    const double horner_21 = 0.047619047619047616 * argument_3 + 0.05263157894736842;
    const double horner_22 = horner_21 * argument_3 + 0.058823529411764705;
    const double horner_23 = horner_22 * argument_3 + 0.06666666666666667;
    const double horner_24 = horner_23 * argument_3 + 0.07692307692307693;
    const double horner_25 = horner_24 * argument_3 + 0.09090909090909091;
    const double horner_26 = horner_25 * argument_3 + 0.1111111111111111;
    const double horner_27 = horner_26 * argument_3 + 0.14285714285714285;
    const double horner_28 = horner_27 * argument_3 + 0.2;
    const double horner_29 = horner_28 * argument_3 + 0.3333333333333333;
    const double value_4 = weight_lr_power * (whole_4 + 2.8853900817779268 * ratio_2 * (horner_29 * argument_3 + 1.0));
    const double shared_4 = select((-1022.0 < value_4) || (value_4 != value_4), value_4, -1022.0);
    const double bounded_2 = select((shared_4 < 1022.0) || (shared_4 != shared_4), shared_4, 1022.0);
    const double whole_6 = select(bounded_2 == bounded_2, bounded_2 + 6755399441055744.0 - 6755399441055744.0, 0.0);
    const double argument_4 = (bounded_2 - whole_6) * 0.6931471805599453;
    const double horner_30 = 2.08767569878681e-09 * argument_4 + 2.505210838544172e-08;
    const double horner_31 = horner_30 * argument_4 + 2.755731922398589e-07;
    const double horner_32 = horner_31 * argument_4 + 2.7557319223985893e-06;
    const double horner_33 = horner_32 * argument_4 + 2.48015873015873e-05;
    const double horner_34 = horner_33 * argument_4 + 0.0001984126984126984;
    const double horner_35 = horner_34 * argument_4 + 0.001388888888888889;
    const double horner_36 = horner_35 * argument_4 + 0.008333333333333333;
    const double horner_37 = horner_36 * argument_4 + 0.041666666666666664;
    const double horner_38 = horner_37 * argument_4 + 0.16666666666666666;
    const double horner_39 = horner_38 * argument_4 + 0.5;
    const double horner_40 = horner_39 * argument_4 + 1.0;
    const double pattern_4 = (whole_6 + 1023.0) * 4503599627370496.0;
    const double weight = select(step == 0.0, of_zero, select(0.0 < step, (horner_20 * argument_2 + 1.0) * from_bit_pattern(pattern_2), double(NAN))) * select(new_lr_max == 0.0, of_zero_2, select(0.0 < new_lr_max, (horner_40 * argument_4 + 1.0) * from_bit_pattern(pattern_4), double(NAN)));
    const double weight_sum = tensor.scalar(kFirstScalar + 0);
    const double new_weight_sum = weight_sum + weight;
    const double share = select(new_weight_sum != 0.0, weight / new_weight_sum, 0.0);
    const double beta1 = tensor.option(8);
    const double step_size = new_scheduled_lr * (1.0 - beta1 * (1.0 - share));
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
    const double weight_decay = tensor.option(9);
    k.grad_factor = float(grad_factor);
    k.weight_decay = float(weight_decay);
    k.has_weight_decay = weight_decay != 0.0;
    k.share = float(share);
    k.step_size = float(step_size);
    k.new_scheduled_lr = float(new_scheduled_lr);
    tensor.scalar(kFirstScalar + 0) = new_weight_sum;
    tensor.scalar(kFirstScalar + 1) = new_lr_max;
    tensor.scalar(kFirstScalar + 2) = new_scheduled_lr;
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats param = x[0];
    const Floats d = select(k.has_weight_decay, scaled_grad + k.weight_decay * param, scaled_grad);
    const Floats z = x[2];
    const Floats new_param = param + k.share * (z - param) - k.step_size * d;
    const Floats new_z = z - k.new_scheduled_lr * d;
    x[0] = new_param;
    x[2] = new_z;
  }
};

struct SgdScheduleFreeWithNormsStage0 : StageDefaults {
  static constexpr const char* kId = "sgd_schedule_free_with_norms_0_e77ed92de497";
  static constexpr unsigned kReads = 0b111;  // param, grad, z
  static constexpr unsigned kWrites = 0b101;  // param, z
  static constexpr unsigned kWeightCopies = 0b100;  // z
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 3;
  static constexpr int kFirstScalar = 1;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
    float grad_factor;
    float weight_decay;
    bool has_weight_decay;
    float share;
    float step_size;
    float new_scheduled_lr;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double lr = tensor.option(4);
    const double step = tensor.step();
    const double warmup_steps = tensor.option(5);
    const double new_scheduled_lr = lr * select(step < warmup_steps, step / warmup_steps, 1.0);
    const double lr_max = tensor.scalar(kFirstScalar + 1);
    const double new_lr_max = select((new_scheduled_lr < lr_max) || (lr_max != lr_max), lr_max, new_scheduled_lr);
    const double r = tensor.option(6);
    const double of_zero = select(0.0 < r, 0.0, select(r < 0.0, HUGE_VAL, 1.0));
    const double value = bit_pattern(step) * 2.220446049250313e-16 - 1023.0;
    const double exponent = value + 6755399441055744.0 - 6755399441055744.0;
    const double shared = select((-1022.0 < exponent) || (exponent != exponent), exponent, -1022.0);
    const double whole = select((shared < 1022.0) || (shared != shared), shared, 1022.0);
    const double whole_2 = whole * -1.0;
    const double pattern = (whole_2 + 1023.0) * 4503599627370496.0;
    const double mantissa = step * from_bit_pattern(pattern);
    const double ratio = (mantissa - 1.0) / (mantissa + 1.0);
    const double argument = ratio * ratio;
    const double horner = 0.047619047619047616 * argument + 0.05263157894736842;
    const double horner_2 = horner * argument + 0.058823529411764705;
    const double horner_3 = horner_2 * argument + 0.06666666666666667;
    const double horner_4 = horner_3 * argument + 0.07692307692307693;
    const double horner_5 = horner_4 * argument + 0.09090909090909091;
    const double horner_6 = horner_5 * argument + 0.1111111111111111;
    const double horner_7 = horner_6 * argument + 0.14285714285714285;
    const double horner_8 = horner_7 * argument + 0.2;
    const double horner_9 = horner_8 * argument + 0.3333333333333333;
    const double value_2 = r * (whole + 2.8853900817779268 * ratio * (horner_9 * argument + 1.0));
    const double shared_2 = select((-1022.0 < value_2) || (value_2 != value_2), value_2, -1022.0);
    const double bounded = select((shared_2 < 1022.0) || (shared_2 != shared_2), shared_2, 1022.0);
    const double whole_3 = select(bounded == bounded, bounded + 6755399441055744.0 - 6755399441055744.0, 0.0);
    const double argument_2 = (bounded - whole_3) * 0.6931471805599453;
    const double horner_10 = 2.08767569878681e-09 * argument_2 + 2.505210838544172e-08;
    const double horner_11 = horner_10 * argument_2 + 2.755731922398589e-07;
    const double horner_12 = horner_11 * argument_2 + 2.7557319223985893e-06;
    const double horner_13 = horner_12 * argument_2 + 2.48015873015873e-05;
    const double horner_14 = horner_13 * argument_2 + 0.0001984126984126984;
    const double horner_15 = horner_14 * argument_2 + 0.001388888888888889;
    const double horner_16 = horner_15 * argument_2 + 0.008333333333333333;
    const double horner_17 = horner_16 * argument_2 + 0.041666666666666664;
    const double horner_18 = horner_17 * argument_2 + 0.16666666666666666;
    const double horner_19 = horner_18 * argument_2 + 0.5;
    const double horner_20 = horner_19 * argument_2 + 1.0;
    const double pattern_2 = (whole_3 + 1023.0) * 4503599627370496.0;
    const double weight_lr_power = tensor.option(7);
    const double of_zero_2 = select(0.0 < weight_lr_power, 0.0, select(weight_lr_power < 0.0, HUGE_VAL, 1.0));
    const double value_3 = bit_pattern(new_lr_max) * 2.220446049250313e-16 - 1023.0;
    const double exponent_2 = value_3 + 6755399441055744.0 - 6755399441055744.0;
    const double shared_3 = select((-1022.0 < exponent_2) || (exponent_2 != exponent_2), exponent_2, -1022.0);
    const double whole_4 = select((shared_3 < 1022.0) || (shared_3 != shared_3), shared_3, 1022.0);
    const double whole_5 = whole_4 * -1.0;
    const double pattern_3 = (whole_5 + 1023.0) * 4503599627370496.0;
    const double mantissa_2 = new_lr_max * from_bit_pattern(pattern_3);
    const double ratio_2 = (mantissa_2 - 1.0) / (mantissa_2 + 1.0);
    const double argument_3 = ratio_2 * ratio_2;
    const double horner_21 = 0.047619047619047616 * argument_3 + 0.05263157894736842;
    const double horner_22 = horner_21 * argument_3 + 0.058823529411764705;
    const double horner_23 = horner_22 * argument_3 + 0.06666666666666667;
    const double horner_24 = horner_23 * argument_3 + 0.07692307692307693;
    const double horner_25 = horner_24 * argument_3 + 0.09090909090909091;
    const double horner_26 = horner_25 * argument_3 + 0.1111111111111111;
    const double horner_27 = horner_26 * argument_3 + 0.14285714285714285;
    const double horner_28 = horner_27 * argument_3 + 0.2;
    const double horner_29 = horner_28 * argument_3 + 0.3333333333333333;
    const double value_4 = weight_lr_power * (whole_4 + 2.8853900817779268 * ratio_2 * (horner_29 * argument_3 + 1.0));
    const double shared_4 = select((-1022.0 < value_4) || (value_4 != value_4), value_4, -1022.0);
    const double bounded_2 = select((shared_4 < 1022.0) || (shared_4 != shared_4), shared_4, 1022.0);
    const double whole_6 = select(bounded_2 == bounded_2, bounded_2 + 6755399441055744.0 - 6755399441055744.0, 0.0);
    const double argument_4 = (bounded_2 - whole_6) * 0.6931471805599453;
    const double horner_30 = 2.08767569878681e-09 * argument_4 + 2.505210838544172e-08;
    const double horner_31 = horner_30 * argument_4 + 2.755731922398589e-07;
    const double horner_32 = horner_31 * argument_4 + 2.7557319223985893e-06;
    const double horner_33 = horner_32 * argument_4 + 2.48015873015873e-05;
    const double horner_34 = horner_33 * argument_4 + 0.0001984126984126984;
    const double horner_35 = horner_34 * argument_4 + 0.001388888888888889;
    const double horner_36 = horner_35 * argument_4 + 0.008333333333333333;
    const double horner_37 = horner_36 * argument_4 + 0.041666666666666664;
    const double horner_38 = horner_37 * argument_4 + 0.16666666666666666;
    const double horner_39 = horner_38 * argument_4 + 0.5;
    const double horner_40 = horner_39 * argument_4 + 1.0;
    const double pattern_4 = (whole_6 + 1023.0) * 4503599627370496.0;
    const double weight = select(step == 0.0, of_zero, select(0.0 < step, (horner_20 * argument_2 + 1.0) * from_bit_pattern(pattern_2), double(NAN))) * select(new_lr_max == 0.0, of_zero_2, select(0.0 < new_lr_max, (horner_40 * argument_4 + 1.0) * from_bit_pattern(pattern_4), double(NAN)));
    const double weight_sum = tensor.scalar(kFirstScalar + 0);
    const double new_weight_sum = weight_sum + weight;
    const double share = select(new_weight_sum != 0.0, weight / new_weight_sum, 0.0);
    const double beta1 = tensor.option(8);
    const double step_size = new_scheduled_lr * (1.0 - beta1 * (1.0 - share));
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
    const double weight_decay = tensor.option(9);
    k.grad_factor = float(grad_factor);
    k.weight_decay = float(weight_decay);
    k.has_weight_decay = weight_decay != 0.0;
    k.share = float(share);
    k.step_size = float(step_size);
    k.new_scheduled_lr = float(new_scheduled_lr);
    tensor.scalar(kFirstScalar + 0) = new_weight_sum;
    tensor.scalar(kFirstScalar + 1) = new_lr_max;
    tensor.scalar(kFirstScalar + 2) = new_scheduled_lr;
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats param = x[0];
    const Floats d = select(k.has_weight_decay, scaled_grad + k.weight_decay * param, scaled_grad);
    const Floats z = x[2];
    const Floats new_param = param + k.share * (z - param) - k.step_size * d;
    const Floats new_z = z - k.new_scheduled_lr * d;
    const Floats update = new_param - param;
    x[0] = new_param;
    x[2] = new_z;
    terms[0] = new_param * new_param;
    terms[1] = update * update;
  }
};

}  // namespace fusedopt
