// Generated from fusedopt.optim.nadam.NadamRule by `make generate`. Do not edit.
#pragma once

#include "core/stage.h"

namespace fusedopt {

struct NadamStage0 : StageDefaults {
  static constexpr const char* kId = "nadam_0_a58d5f8fbd73";
  static constexpr unsigned kReads = 0b1111;  // param, grad, exp_avg, exp_avg_sq
  static constexpr unsigned kWrites = 0b1101;  // param, exp_avg, exp_avg_sq
  static constexpr unsigned kHoldsSigned = 0b100;  // exp_avg
  static constexpr unsigned kHoldsSquares = 0b1000;  // exp_avg_sq
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 4;
  static constexpr int kFirstScalar = 2;

  struct Coefficients {
    float grad_factor;
    float l2;
    bool has_l2;
    float shrink;
    float beta1;
    float gain;
    float beta2;
    float square_gain;
    float inverse_root;
    float eps;
    float grad_step_size;
    float step_size;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double step = tensor.step();
    const double t = step + 1.0;
    const double beta1 = tensor.option(4);
    const double momentum_decay = tensor.option(5);
    const double exponent = step * momentum_decay;
    const double base = select(exponent != 0.0, 0.96, 0.96);
    const double of_zero = select(0.0 < exponent, 0.0, select(exponent < 0.0, HUGE_VAL, 1.0));
    const double value = bit_pattern(base) * 2.220446049250313e-16 - 1023.0;
    const double exponent_2 = value + 6755399441055744.0 - 6755399441055744.0;
    const double shared = select((-1022.0 < exponent_2) || (exponent_2 != exponent_2), exponent_2, -1022.0);
    const double whole = select((shared < 1022.0) || (shared != shared), shared, 1022.0);
    const double whole_2 = whole * -1.0;
    const double pattern = (whole_2 + 1023.0) * 4503599627370496.0;
    const double mantissa = base * from_bit_pattern(pattern);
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
    const double value_2 = exponent * (whole + 2.8853900817779268 * ratio * (horner_9 * argument + 1.0));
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
    const double mu = beta1 * (1.0 - 0.5 * select(base == 0.0, of_zero, select(0.0 < base, (horner_20 * argument_2 + 1.0) * from_bit_pattern(pattern_2), double(NAN))));
    const double exponent_3 = t * momentum_decay;
    const double base_2 = select(exponent_3 != 0.0, 0.96, 0.96);
    const double of_zero_2 = select(0.0 < exponent_3, 0.0, select(exponent_3 < 0.0, HUGE_VAL, 1.0));
    const double value_3 = bit_pattern(base_2) * 2.220446049250313e-16 - 1023.0;
    const double exponent_4 = value_3 + 6755399441055744.0 - 6755399441055744.0;
    const double shared_3 = select((-1022.0 < exponent_4) || (exponent_4 != exponent_4), exponent_4, -1022.0);
    const double whole_4 = select((shared_3 < 1022.0) || (shared_3 != shared_3), shared_3, 1022.0);
    const double whole_5 = whole_4 * -1.0;
    const double pattern_3 = (whole_5 + 1023.0) * 4503599627370496.0;
    const double mantissa_2 = base_2 * from_bit_pattern(pattern_3);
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
    const double value_4 = exponent_3 * (whole_4 + 2.8853900817779268 * ratio_2 * (horner_29 * argument_3 + 1.0));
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
    const double next_mu = beta1 * (1.0 - 0.5 * select(base_2 == 0.0, of_zero_2, select(0.0 < base_2, (horner_40 * argument_4 + 1.0) * from_bit_pattern(pattern_4), double(NAN))));
    const double mu_product = tensor.scalar(kFirstScalar + 0);
    const double new_mu_product = select((step == 1.0) && (mu_product == 0.0), 1.0, mu_product) * mu;
    const double lr = tensor.option(6);
    const double grad_step_size = lr * (1.0 - mu) / (1.0 - new_mu_product);
    const double step_size = lr * next_mu / (1.0 - new_mu_product * next_mu);
    const double decoupled_weight_decay = tensor.option(7);
    const double weight_decay = tensor.option(8);
    const double l2 = select(decoupled_weight_decay != 0.0, 0.0, weight_decay);
    const double shrink = select(decoupled_weight_decay != 0.0, 1.0 - lr * weight_decay, 1.0);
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
    const double gain = 1.0 - beta1;
    const double beta2 = tensor.option(9);
    const double square_gain = 1.0 - beta2;
    const double correction = 1.0 - powi(beta2, step);
    const double eps = tensor.option(10);
    const double inverse_root = 1.0 / root(correction);
    k.grad_factor = float(grad_factor);
    k.l2 = float(l2);
    k.has_l2 = l2 != 0.0;
    k.shrink = float(shrink);
    k.beta1 = float(beta1);
    k.gain = float(gain);
    k.beta2 = float(beta2);
    k.square_gain = float(square_gain);
    k.inverse_root = float(inverse_root);
    k.eps = float(eps);
    k.grad_step_size = float(grad_step_size);
    k.step_size = float(step_size);
    tensor.scalar(kFirstScalar + 0) = new_mu_product;
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats param = x[0];
    const Floats g = select(k.has_l2, scaled_grad + k.l2 * param, scaled_grad);
    const Floats param_2 = k.shrink * param;
    const Floats exp_avg = x[2];
    const Floats new_exp_avg = k.beta1 * exp_avg + k.gain * g;
    const Floats exp_avg_sq = x[3];
    const Floats new_exp_avg_sq = k.beta2 * exp_avg_sq + k.square_gain * g * g;
    const Floats rms = root(new_exp_avg_sq) * k.inverse_root + k.eps;
    const Floats new_param = param_2 - (k.grad_step_size * g + k.step_size * new_exp_avg) / rms;
    x[0] = new_param;
    x[2] = new_exp_avg;
    x[3] = new_exp_avg_sq;
  }
};

struct NadamWithNormsStage0 : StageDefaults {
  static constexpr const char* kId = "nadam_with_norms_0_282af267079a";
  static constexpr unsigned kReads = 0b1111;  // param, grad, exp_avg, exp_avg_sq
  static constexpr unsigned kWrites = 0b1101;  // param, exp_avg, exp_avg_sq
  static constexpr unsigned kHoldsSigned = 0b100;  // exp_avg
  static constexpr unsigned kHoldsSquares = 0b1000;  // exp_avg_sq
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 4;
  static constexpr int kFirstScalar = 2;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
    float grad_factor;
    float l2;
    bool has_l2;
    float shrink;
    float beta1;
    float gain;
    float beta2;
    float square_gain;
    float inverse_root;
    float eps;
    float grad_step_size;
    float step_size;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double step = tensor.step();
    const double t = step + 1.0;
    const double beta1 = tensor.option(4);
    const double momentum_decay = tensor.option(5);
    const double exponent = step * momentum_decay;
    const double base = select(exponent != 0.0, 0.96, 0.96);
    const double of_zero = select(0.0 < exponent, 0.0, select(exponent < 0.0, HUGE_VAL, 1.0));
    const double value = bit_pattern(base) * 2.220446049250313e-16 - 1023.0;
    const double exponent_2 = value + 6755399441055744.0 - 6755399441055744.0;
    const double shared = select((-1022.0 < exponent_2) || (exponent_2 != exponent_2), exponent_2, -1022.0);
    const double whole = select((shared < 1022.0) || (shared != shared), shared, 1022.0);
    const double whole_2 = whole * -1.0;
    const double pattern = (whole_2 + 1023.0) * 4503599627370496.0;
    const double mantissa = base * from_bit_pattern(pattern);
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
    const double value_2 = exponent * (whole + 2.8853900817779268 * ratio * (horner_9 * argument + 1.0));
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
    const double mu = beta1 * (1.0 - 0.5 * select(base == 0.0, of_zero, select(0.0 < base, (horner_20 * argument_2 + 1.0) * from_bit_pattern(pattern_2), double(NAN))));
    const double exponent_3 = t * momentum_decay;
    const double base_2 = select(exponent_3 != 0.0, 0.96, 0.96);
    const double of_zero_2 = select(0.0 < exponent_3, 0.0, select(exponent_3 < 0.0, HUGE_VAL, 1.0));
    const double value_3 = bit_pattern(base_2) * 2.220446049250313e-16 - 1023.0;
    const double exponent_4 = value_3 + 6755399441055744.0 - 6755399441055744.0;
    const double shared_3 = select((-1022.0 < exponent_4) || (exponent_4 != exponent_4), exponent_4, -1022.0);
    const double whole_4 = select((shared_3 < 1022.0) || (shared_3 != shared_3), shared_3, 1022.0);
    const double whole_5 = whole_4 * -1.0;
    const double pattern_3 = (whole_5 + 1023.0) * 4503599627370496.0;
    const double mantissa_2 = base_2 * from_bit_pattern(pattern_3);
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
    const double value_4 = exponent_3 * (whole_4 + 2.8853900817779268 * ratio_2 * (horner_29 * argument_3 + 1.0));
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
    const double next_mu = beta1 * (1.0 - 0.5 * select(base_2 == 0.0, of_zero_2, select(0.0 < base_2, (horner_40 * argument_4 + 1.0) * from_bit_pattern(pattern_4), double(NAN))));
    const double mu_product = tensor.scalar(kFirstScalar + 0);
    const double new_mu_product = select((step == 1.0) && (mu_product == 0.0), 1.0, mu_product) * mu;
    const double lr = tensor.option(6);
    const double grad_step_size = lr * (1.0 - mu) / (1.0 - new_mu_product);
    const double step_size = lr * next_mu / (1.0 - new_mu_product * next_mu);
    const double decoupled_weight_decay = tensor.option(7);
    const double weight_decay = tensor.option(8);
    const double l2 = select(decoupled_weight_decay != 0.0, 0.0, weight_decay);
    const double shrink = select(decoupled_weight_decay != 0.0, 1.0 - lr * weight_decay, 1.0);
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
    const double gain = 1.0 - beta1;
    const double beta2 = tensor.option(9);
    const double square_gain = 1.0 - beta2;
    const double correction = 1.0 - powi(beta2, step);
    const double eps = tensor.option(10);
    const double inverse_root = 1.0 / root(correction);
    k.grad_factor = float(grad_factor);
    k.l2 = float(l2);
    k.has_l2 = l2 != 0.0;
    k.shrink = float(shrink);
    k.beta1 = float(beta1);
    k.gain = float(gain);
    k.beta2 = float(beta2);
    k.square_gain = float(square_gain);
    k.inverse_root = float(inverse_root);
    k.eps = float(eps);
    k.grad_step_size = float(grad_step_size);
    k.step_size = float(step_size);
    tensor.scalar(kFirstScalar + 0) = new_mu_product;
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats param = x[0];
    const Floats g = select(k.has_l2, scaled_grad + k.l2 * param, scaled_grad);
    const Floats param_2 = k.shrink * param;
    const Floats exp_avg = x[2];
    const Floats new_exp_avg = k.beta1 * exp_avg + k.gain * g;
    const Floats exp_avg_sq = x[3];
    const Floats new_exp_avg_sq = k.beta2 * exp_avg_sq + k.square_gain * g * g;
    const Floats rms = root(new_exp_avg_sq) * k.inverse_root + k.eps;
    const Floats new_param = param_2 - (k.grad_step_size * g + k.step_size * new_exp_avg) / rms;
    const Floats update = new_param - param;
    x[0] = new_param;
    x[2] = new_exp_avg;
    x[3] = new_exp_avg_sq;
    terms[0] = new_param * new_param;
    terms[1] = update * update;
  }
};

}  // namespace fusedopt
