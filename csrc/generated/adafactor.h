// Generated from fusedopt.optim.adafactor.AdafactorRule by `make generate`. Do not edit.
#pragma once

#include "core/stage.h"

namespace fusedopt {

struct AdafactorStage0 : StageDefaults {
  static constexpr const char* kId = "adafactor_0_46bc9fb76584";
  static constexpr unsigned kReads = 0b111;  // param, grad, exp_avg_sq
  static constexpr unsigned kWrites = 0b100;  // exp_avg_sq
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 3;
  static constexpr int kFirstScalar = 1;
  static constexpr int kFirstLength = 2;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 2;

  struct Coefficients {
    float grad_factor;
    float eps1;
    float beta;
    float gain;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double step = tensor.step();
    const double decay_rate = tensor.option(4);
    const double of_zero = select(0.0 < decay_rate, 0.0, select(decay_rate < 0.0, HUGE_VAL, 1.0));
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
    const double value_2 = decay_rate * (whole + 2.8853900817779268 * ratio * (horner_9 * argument + 1.0));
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
    const double beta = 1.0 - select(step == 0.0, of_zero, select(0.0 < step, (horner_20 * argument_2 + 1.0) * from_bit_pattern(pattern_2), double(NAN)));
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
    const double eps1 = tensor.option(5);
    const double gain = 1.0 - beta;
    k.grad_factor = float(grad_factor);
    k.eps1 = float(eps1);
    k.beta = float(beta);
    k.gain = float(gain);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats square = scaled_grad * scaled_grad + k.eps1;
    const Floats exp_avg_sq = x[2];
    const Floats new_exp_avg_sq = k.beta * exp_avg_sq + k.gain * square;
    const Floats d = scaled_grad / root(new_exp_avg_sq);
    const Floats param = x[0];
    x[2] = new_exp_avg_sq;
    terms[0] = d * d;
    terms[1] = param * param;
  }
};

struct AdafactorStage1 : StageDefaults {
  static constexpr const char* kId = "adafactor_1_46bc9fb76584";
  static constexpr unsigned kReads = 0b111;  // param, grad, exp_avg_sq
  static constexpr unsigned kWrites = 0b1;  // param
  static constexpr int kSlots = 3;
  static constexpr int kFirstScalar = 1;
  static constexpr int kFirstLength = 2;

  struct Coefficients {
    float grad_factor;
    float step_size;
    float factor;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double step = tensor.step();
    const double max_grad_norm = tensor.option(1);
    const double grad_norm = tensor.grad_norm();
    const double tensor_grad_norm = tensor.tensor_grad_norm();
    const double max_tensor_grad_norm = tensor.option(3);
    const double maximize = tensor.option(2);
    const double grad_scale = tensor.option(0);
    const double tensor_length = tensor.length(kFirstLength + 0);
    const double value = tensor.sum(0);
    const double value_2 = tensor.sum(1);
    const double direction_sq = value / tensor_length;
    const double param_sq = value_2 / tensor_length;
    const double new_RMS = root(param_sq);
    const double shared = 1.0 / root(step);
    const double warmup_init = tensor.option(6);
    const double shared_2 = select(warmup_init != 0.0, 1e-06 * step, 0.01);
    const double relative_lr = select((shared < shared_2) || (shared != shared), shared, shared_2);
    const double relative_step = tensor.option(7);
    const double lr = tensor.option(8);
    const double scale_parameter = tensor.option(9);
    const double eps2 = tensor.option(10);
    const double lr_2 = select(relative_step != 0.0, relative_lr, lr) * select(scale_parameter != 0.0, select((eps2 < new_RMS) || (new_RMS != new_RMS), new_RMS, eps2), 1.0);
    const double clip_threshold = tensor.option(11);
    const double shared_3 = root(direction_sq) / clip_threshold;
    const double step_size = lr_2 / select((1.0 < shared_3) || (shared_3 != shared_3), shared_3, 1.0);
    const double padded_norm = grad_norm + 1e-06;
    const double clip = select(max_grad_norm != 0.0, select(padded_norm <= max_grad_norm, 1.0, max_grad_norm / padded_norm), 1.0);
    const double padded_norm_2 = tensor_grad_norm + 1e-06;
    const double own_clip = select(padded_norm_2 <= max_tensor_grad_norm, 1.0, max_tensor_grad_norm / padded_norm_2);
    const double clip_2 = select(max_tensor_grad_norm != 0.0, select((own_clip < clip) || (own_clip != own_clip), own_clip, clip), clip);
    const double grad_factor = select(maximize != 0.0, clip_2 * -1.0, clip_2) / grad_scale;
    const double weight_decay = tensor.option(12);
    k.grad_factor = float(grad_factor);
    k.step_size = float(step_size);
    k.factor = float(1.0 - lr_2 * weight_decay);
    tensor.scalar(kFirstScalar + 0) = new_RMS;
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats exp_avg_sq = x[2];
    const Floats change = k.step_size * (scaled_grad / root(exp_avg_sq));
    const Floats param = x[0];
    const Floats new_param = k.factor * param - change;
    x[0] = new_param;
  }
};

struct AdafactorFactoredStage0 : StageDefaults {
  static constexpr const char* kId = "adafactor_factored_0_cf6d65cb10fc";
  static constexpr Walk kWalk = Walk::kTiles;  // over the elements
  static constexpr unsigned kReads = 0b10;  // grad
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 2;
  static constexpr int kFirstLength = 1;
  static constexpr int kTerms = 2;
  static constexpr unsigned kRowOperands = 0b1;

  struct Coefficients {
    float grad_factor;
    float eps1;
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
    const double eps1 = tensor.option(5);
    k.grad_factor = float(grad_factor);
    k.eps1 = float(eps1);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats square = scaled_grad * scaled_grad + k.eps1;
    terms[0] = square;
    terms[1] = square;
  }
};

struct AdafactorFactoredStage1 : StageDefaults {
  static constexpr const char* kId = "adafactor_factored_1_cf6d65cb10fc";
  static constexpr Walk kWalk = Walk::kLines;  // over the columns
  static constexpr unsigned kReads = 0b11;  // exp_avg_sq_col, scratch
  static constexpr unsigned kWrites = 0b1;  // exp_avg_sq_col
  static constexpr int kSlots = 5;
  static constexpr int kFirstLength = 1;

  struct Coefficients {
    float columns_length;
    float beta;
    float gain;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double step = tensor.step();
    const double decay_rate = tensor.option(4);
    const double of_zero = select(0.0 < decay_rate, 0.0, select(decay_rate < 0.0, HUGE_VAL, 1.0));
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
    const double value_2 = decay_rate * (whole + 2.8853900817779268 * ratio * (horner_9 * argument + 1.0));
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
    const double beta = 1.0 - select(step == 0.0, of_zero, select(0.0 < step, (horner_20 * argument_2 + 1.0) * from_bit_pattern(pattern_2), double(NAN)));
    const double columns_length = tensor.length(kFirstLength + 1);
    const double gain = 1.0 - beta;
    k.columns_length = float(columns_length);
    k.beta = float(beta);
    k.gain = float(gain);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats value = x[1];
    const Floats columns = value / k.columns_length;
    const Floats exp_avg_sq_col = x[0];
    const Floats new_exp_avg_sq_col = k.beta * exp_avg_sq_col + k.gain * columns;
    x[0] = new_exp_avg_sq_col;
  }
};

struct AdafactorFactoredStage2 : StageDefaults {
  static constexpr const char* kId = "adafactor_factored_2_cf6d65cb10fc";
  static constexpr Walk kWalk = Walk::kLines;  // over the rows
  static constexpr unsigned kReads = 0b11;  // exp_avg_sq_row, scratch
  static constexpr unsigned kWrites = 0b1;  // exp_avg_sq_row
  static constexpr int kSlots = 4;
  static constexpr int kFirstLength = 1;

  struct Coefficients {
    float rows_length;
    float beta;
    float gain;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double step = tensor.step();
    const double decay_rate = tensor.option(4);
    const double of_zero = select(0.0 < decay_rate, 0.0, select(decay_rate < 0.0, HUGE_VAL, 1.0));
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
    const double value_2 = decay_rate * (whole + 2.8853900817779268 * ratio * (horner_9 * argument + 1.0));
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
    const double beta = 1.0 - select(step == 0.0, of_zero, select(0.0 < step, (horner_20 * argument_2 + 1.0) * from_bit_pattern(pattern_2), double(NAN)));
    const double rows_length = tensor.length(kFirstLength + 0);
    const double gain = 1.0 - beta;
    k.rows_length = float(rows_length);
    k.beta = float(beta);
    k.gain = float(gain);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats value = x[1];
    const Floats rows = value / k.rows_length;
    const Floats exp_avg_sq_row = x[0];
    const Floats new_exp_avg_sq_row = k.beta * exp_avg_sq_row + k.gain * rows;
    x[0] = new_exp_avg_sq_row;
  }
};

struct AdafactorFactoredStage3 : StageDefaults {
  static constexpr const char* kId = "adafactor_factored_3_cf6d65cb10fc";
  static constexpr Walk kWalk = Walk::kTiles;  // over the elements
  static constexpr int kSlots = 2;
  static constexpr int kFirstLength = 1;
  static constexpr int kTerms = 1;
  static constexpr int kLineInputs = 1;
  static constexpr int kFirstOperand = 2;
  static constexpr unsigned kRowOperands = 0b1;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats*, const Floats* lines, Floats* terms) {
    terms[0] = lines[0];
  }
};

struct AdafactorFactoredStage4 : StageDefaults {
  static constexpr const char* kId = "adafactor_factored_4_cf6d65cb10fc";
  static constexpr Walk kWalk = Walk::kLines;  // over the columns
  static constexpr unsigned kReads = 0b101;  // exp_avg_sq_col, scratch
  static constexpr unsigned kWrites = 0b1000;  // scratch
  static constexpr int kSlots = 5;
  static constexpr int kFirstLength = 1;

  struct Coefficients {
    float columns_length;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double columns_length = tensor.length(kFirstLength + 1);
    k.columns_length = float(columns_length);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats value = x[2];
    const Floats mean_row = value / k.columns_length;
    const Floats exp_avg_sq_col = x[0];
    x[3] = root(mean_row) / root(exp_avg_sq_col);
  }
};

struct AdafactorFactoredStage5 : StageDefaults {
  static constexpr const char* kId = "adafactor_factored_5_cf6d65cb10fc";
  static constexpr Walk kWalk = Walk::kLines;  // over the rows
  static constexpr unsigned kReads = 0b1;  // exp_avg_sq_row
  static constexpr unsigned kWrites = 0b100;  // scratch
  static constexpr int kSlots = 4;
  static constexpr int kFirstLength = 1;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats exp_avg_sq_row = x[0];
    x[2] = float(1.0) / root(exp_avg_sq_row);
  }
};

struct AdafactorFactoredStage6 : StageDefaults {
  static constexpr const char* kId = "adafactor_factored_6_cf6d65cb10fc";
  static constexpr Walk kWalk = Walk::kTiles;  // over the elements
  static constexpr unsigned kReads = 0b11;  // param, grad
  static constexpr int kSlots = 2;
  static constexpr int kFirstLength = 1;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 2;
  static constexpr int kLineInputs = 2;
  static constexpr int kFirstOperand = 4;
  static constexpr unsigned kRowOperands = 0b1;

  struct Coefficients {
    float grad_factor;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double max_grad_norm = tensor.option(1);
    const double grad_norm = tensor.grad_norm();
    const double tensor_grad_norm = tensor.tensor_grad_norm();
    const double max_tensor_grad_norm = tensor.option(3);
    const double maximize = tensor.option(2);
    const double grad_scale = tensor.option(0);
    const double padded_norm = grad_norm + 1e-06;
    const double clip = select(max_grad_norm != 0.0, select(padded_norm <= max_grad_norm, 1.0, max_grad_norm / padded_norm), 1.0);
    const double padded_norm_2 = tensor_grad_norm + 1e-06;
    const double own_clip = select(padded_norm_2 <= max_tensor_grad_norm, 1.0, max_tensor_grad_norm / padded_norm_2);
    const double clip_2 = select(max_tensor_grad_norm != 0.0, select((own_clip < clip) || (own_clip != own_clip), own_clip, clip), clip);
    const double grad_factor = select(maximize != 0.0, clip_2 * -1.0, clip_2) / grad_scale;
    k.grad_factor = float(grad_factor);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats* lines, Floats* terms) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats d = scaled_grad * lines[0] * lines[1];
    const Floats param = x[0];
    terms[0] = d * d;
    terms[1] = param * param;
  }
};

struct AdafactorFactoredStage7 : StageDefaults {
  static constexpr const char* kId = "adafactor_factored_7_cf6d65cb10fc";
  static constexpr Walk kWalk = Walk::kLines;  // over the columns
  static constexpr unsigned kReads = 0b101;  // exp_avg_sq_col, scratch
  static constexpr unsigned kWrites = 0b10000;  // scratch
  static constexpr int kSlots = 5;
  static constexpr int kFirstLength = 1;

  struct Coefficients {
    float columns_length;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double columns_length = tensor.length(kFirstLength + 1);
    k.columns_length = float(columns_length);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats value = x[2];
    const Floats mean_row = value / k.columns_length;
    const Floats exp_avg_sq_col = x[0];
    x[4] = root(mean_row) / root(exp_avg_sq_col);
  }
};

struct AdafactorFactoredStage8 : StageDefaults {
  static constexpr const char* kId = "adafactor_factored_8_cf6d65cb10fc";
  static constexpr Walk kWalk = Walk::kLines;  // over the rows
  static constexpr unsigned kReads = 0b1;  // exp_avg_sq_row
  static constexpr unsigned kWrites = 0b1000;  // scratch
  static constexpr int kSlots = 4;
  static constexpr int kFirstLength = 1;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats exp_avg_sq_row = x[0];
    x[3] = float(1.0) / root(exp_avg_sq_row);
  }
};

struct AdafactorFactoredStage9 : StageDefaults {
  static constexpr const char* kId = "adafactor_factored_9_cf6d65cb10fc";
  static constexpr Walk kWalk = Walk::kTiles;  // over the elements
  static constexpr unsigned kReads = 0b11;  // param, grad
  static constexpr unsigned kWrites = 0b1;  // param
  static constexpr int kSlots = 2;
  static constexpr int kFirstLength = 1;
  static constexpr int kLineInputs = 2;
  static constexpr int kFirstOperand = 6;
  static constexpr unsigned kRowOperands = 0b1;

  struct Coefficients {
    float grad_factor;
    float step_size;
    float factor;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double step = tensor.step();
    const double max_grad_norm = tensor.option(1);
    const double grad_norm = tensor.grad_norm();
    const double tensor_grad_norm = tensor.tensor_grad_norm();
    const double max_tensor_grad_norm = tensor.option(3);
    const double maximize = tensor.option(2);
    const double grad_scale = tensor.option(0);
    const double tensor_length = tensor.length(kFirstLength + 2);
    const double value = tensor.sum(0);
    const double value_2 = tensor.sum(1);
    const double direction_sq = value / tensor_length;
    const double param_sq = value_2 / tensor_length;
    const double new_RMS = root(param_sq);
    const double shared = 1.0 / root(step);
    const double warmup_init = tensor.option(6);
    const double shared_2 = select(warmup_init != 0.0, 1e-06 * step, 0.01);
    const double relative_lr = select((shared < shared_2) || (shared != shared), shared, shared_2);
    const double relative_step = tensor.option(7);
    const double lr = tensor.option(8);
    const double scale_parameter = tensor.option(9);
    const double eps2 = tensor.option(10);
    const double lr_2 = select(relative_step != 0.0, relative_lr, lr) * select(scale_parameter != 0.0, select((eps2 < new_RMS) || (new_RMS != new_RMS), new_RMS, eps2), 1.0);
    const double clip_threshold = tensor.option(11);
    const double shared_3 = root(direction_sq) / clip_threshold;
    const double step_size = lr_2 / select((1.0 < shared_3) || (shared_3 != shared_3), shared_3, 1.0);
    const double padded_norm = grad_norm + 1e-06;
    const double clip = select(max_grad_norm != 0.0, select(padded_norm <= max_grad_norm, 1.0, max_grad_norm / padded_norm), 1.0);
    const double padded_norm_2 = tensor_grad_norm + 1e-06;
    const double own_clip = select(padded_norm_2 <= max_tensor_grad_norm, 1.0, max_tensor_grad_norm / padded_norm_2);
    const double clip_2 = select(max_tensor_grad_norm != 0.0, select((own_clip < clip) || (own_clip != own_clip), own_clip, clip), clip);
    const double grad_factor = select(maximize != 0.0, clip_2 * -1.0, clip_2) / grad_scale;
    const double weight_decay = tensor.option(12);
    k.grad_factor = float(grad_factor);
    k.step_size = float(step_size);
    k.factor = float(1.0 - lr_2 * weight_decay);
    tensor.scalar(kFirstScalar + 0) = new_RMS;
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats* lines, Floats*) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats change = k.step_size * (scaled_grad * lines[0] * lines[1]);
    const Floats param = x[0];
    const Floats new_param = k.factor * param - change;
    x[0] = new_param;
  }
};

using AdafactorFactoredStages = List<
    AdafactorFactoredStage0,
    AdafactorFactoredStage1,
    AdafactorFactoredStage2,
    AdafactorFactoredStage3,
    AdafactorFactoredStage4,
    AdafactorFactoredStage5,
    AdafactorFactoredStage6,
    AdafactorFactoredStage7,
    AdafactorFactoredStage8,
    AdafactorFactoredStage9>;

struct AdafactorMomentumStage0 : StageDefaults {
  static constexpr const char* kId = "adafactor_momentum_0_75cd84e17d67";
  static constexpr unsigned kReads = 0b1011;  // param, grad, exp_avg_sq
  static constexpr unsigned kWrites = 0b1000;  // exp_avg_sq
  static constexpr unsigned kHoldsSigned = 0b100;  // exp_avg
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 4;
  static constexpr int kFirstScalar = 2;
  static constexpr int kFirstLength = 3;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 2;

  struct Coefficients {
    float grad_factor;
    float eps1;
    float beta;
    float gain;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double step = tensor.step();
    const double decay_rate = tensor.option(4);
    const double of_zero = select(0.0 < decay_rate, 0.0, select(decay_rate < 0.0, HUGE_VAL, 1.0));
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
    const double value_2 = decay_rate * (whole + 2.8853900817779268 * ratio * (horner_9 * argument + 1.0));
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
    const double beta = 1.0 - select(step == 0.0, of_zero, select(0.0 < step, (horner_20 * argument_2 + 1.0) * from_bit_pattern(pattern_2), double(NAN)));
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
    const double eps1 = tensor.option(5);
    const double gain = 1.0 - beta;
    k.grad_factor = float(grad_factor);
    k.eps1 = float(eps1);
    k.beta = float(beta);
    k.gain = float(gain);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats square = scaled_grad * scaled_grad + k.eps1;
    const Floats exp_avg_sq = x[3];
    const Floats new_exp_avg_sq = k.beta * exp_avg_sq + k.gain * square;
    const Floats d = scaled_grad / root(new_exp_avg_sq);
    const Floats param = x[0];
    x[3] = new_exp_avg_sq;
    terms[0] = d * d;
    terms[1] = param * param;
  }
};

struct AdafactorMomentumStage1 : StageDefaults {
  static constexpr const char* kId = "adafactor_momentum_1_75cd84e17d67";
  static constexpr unsigned kReads = 0b1111;  // param, grad, exp_avg, exp_avg_sq
  static constexpr unsigned kWrites = 0b101;  // param, exp_avg
  static constexpr unsigned kHoldsSigned = 0b100;  // exp_avg
  static constexpr int kSlots = 4;
  static constexpr int kFirstScalar = 2;
  static constexpr int kFirstLength = 3;

  struct Coefficients {
    float grad_factor;
    float step_size;
    float beta1;
    float gain;
    float factor;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double step = tensor.step();
    const double max_grad_norm = tensor.option(1);
    const double grad_norm = tensor.grad_norm();
    const double tensor_grad_norm = tensor.tensor_grad_norm();
    const double max_tensor_grad_norm = tensor.option(3);
    const double maximize = tensor.option(2);
    const double grad_scale = tensor.option(0);
    const double tensor_length = tensor.length(kFirstLength + 0);
    const double value = tensor.sum(0);
    const double value_2 = tensor.sum(1);
    const double direction_sq = value / tensor_length;
    const double param_sq = value_2 / tensor_length;
    const double new_RMS = root(param_sq);
    const double shared = 1.0 / root(step);
    const double warmup_init = tensor.option(6);
    const double shared_2 = select(warmup_init != 0.0, 1e-06 * step, 0.01);
    const double relative_lr = select((shared < shared_2) || (shared != shared), shared, shared_2);
    const double relative_step = tensor.option(7);
    const double lr = tensor.option(8);
    const double scale_parameter = tensor.option(9);
    const double eps2 = tensor.option(10);
    const double lr_2 = select(relative_step != 0.0, relative_lr, lr) * select(scale_parameter != 0.0, select((eps2 < new_RMS) || (new_RMS != new_RMS), new_RMS, eps2), 1.0);
    const double clip_threshold = tensor.option(11);
    const double shared_3 = root(direction_sq) / clip_threshold;
    const double step_size = lr_2 / select((1.0 < shared_3) || (shared_3 != shared_3), shared_3, 1.0);
    const double padded_norm = grad_norm + 1e-06;
    const double clip = select(max_grad_norm != 0.0, select(padded_norm <= max_grad_norm, 1.0, max_grad_norm / padded_norm), 1.0);
    const double padded_norm_2 = tensor_grad_norm + 1e-06;
    const double own_clip = select(padded_norm_2 <= max_tensor_grad_norm, 1.0, max_tensor_grad_norm / padded_norm_2);
    const double clip_2 = select(max_tensor_grad_norm != 0.0, select((own_clip < clip) || (own_clip != own_clip), own_clip, clip), clip);
    const double grad_factor = select(maximize != 0.0, clip_2 * -1.0, clip_2) / grad_scale;
    const double beta1 = tensor.option(12);
    const double gain = 1.0 - beta1;
    const double weight_decay = tensor.option(13);
    k.grad_factor = float(grad_factor);
    k.step_size = float(step_size);
    k.beta1 = float(beta1);
    k.gain = float(gain);
    k.factor = float(1.0 - lr_2 * weight_decay);
    tensor.scalar(kFirstScalar + 0) = new_RMS;
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats exp_avg_sq = x[3];
    const Floats change = k.step_size * (scaled_grad / root(exp_avg_sq));
    const Floats exp_avg = x[2];
    const Floats new_exp_avg = k.beta1 * exp_avg + k.gain * change;
    const Floats param = x[0];
    const Floats new_param = k.factor * param - new_exp_avg;
    x[0] = new_param;
    x[2] = new_exp_avg;
  }
};

struct AdafactorMomentumFactoredStage0 : StageDefaults {
  static constexpr const char* kId = "adafactor_momentum_factored_0_791eead1e9b8";
  static constexpr Walk kWalk = Walk::kTiles;  // over the elements
  static constexpr unsigned kReads = 0b10;  // grad
  static constexpr unsigned kHoldsSigned = 0b100;  // exp_avg
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 3;
  static constexpr int kFirstScalar = 1;
  static constexpr int kFirstLength = 2;
  static constexpr int kTerms = 2;
  static constexpr unsigned kRowOperands = 0b1;

  struct Coefficients {
    float grad_factor;
    float eps1;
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
    const double eps1 = tensor.option(5);
    k.grad_factor = float(grad_factor);
    k.eps1 = float(eps1);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats square = scaled_grad * scaled_grad + k.eps1;
    terms[0] = square;
    terms[1] = square;
  }
};

struct AdafactorMomentumFactoredStage1 : StageDefaults {
  static constexpr const char* kId = "adafactor_momentum_factored_1_791eead1e9b8";
  static constexpr Walk kWalk = Walk::kLines;  // over the columns
  static constexpr unsigned kReads = 0b11;  // exp_avg_sq_col, scratch
  static constexpr unsigned kWrites = 0b1;  // exp_avg_sq_col
  static constexpr int kSlots = 5;
  static constexpr int kFirstScalar = 1;
  static constexpr int kFirstLength = 2;

  struct Coefficients {
    float columns_length;
    float beta;
    float gain;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double step = tensor.step();
    const double decay_rate = tensor.option(4);
    const double of_zero = select(0.0 < decay_rate, 0.0, select(decay_rate < 0.0, HUGE_VAL, 1.0));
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
    const double value_2 = decay_rate * (whole + 2.8853900817779268 * ratio * (horner_9 * argument + 1.0));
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
    const double beta = 1.0 - select(step == 0.0, of_zero, select(0.0 < step, (horner_20 * argument_2 + 1.0) * from_bit_pattern(pattern_2), double(NAN)));
    const double columns_length = tensor.length(kFirstLength + 1);
    const double gain = 1.0 - beta;
    k.columns_length = float(columns_length);
    k.beta = float(beta);
    k.gain = float(gain);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats value = x[1];
    const Floats columns = value / k.columns_length;
    const Floats exp_avg_sq_col = x[0];
    const Floats new_exp_avg_sq_col = k.beta * exp_avg_sq_col + k.gain * columns;
    x[0] = new_exp_avg_sq_col;
  }
};

struct AdafactorMomentumFactoredStage2 : StageDefaults {
  static constexpr const char* kId = "adafactor_momentum_factored_2_791eead1e9b8";
  static constexpr Walk kWalk = Walk::kLines;  // over the rows
  static constexpr unsigned kReads = 0b11;  // exp_avg_sq_row, scratch
  static constexpr unsigned kWrites = 0b1;  // exp_avg_sq_row
  static constexpr int kSlots = 4;
  static constexpr int kFirstScalar = 1;
  static constexpr int kFirstLength = 2;

  struct Coefficients {
    float rows_length;
    float beta;
    float gain;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double step = tensor.step();
    const double decay_rate = tensor.option(4);
    const double of_zero = select(0.0 < decay_rate, 0.0, select(decay_rate < 0.0, HUGE_VAL, 1.0));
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
    const double value_2 = decay_rate * (whole + 2.8853900817779268 * ratio * (horner_9 * argument + 1.0));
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
    const double beta = 1.0 - select(step == 0.0, of_zero, select(0.0 < step, (horner_20 * argument_2 + 1.0) * from_bit_pattern(pattern_2), double(NAN)));
    const double rows_length = tensor.length(kFirstLength + 0);
    const double gain = 1.0 - beta;
    k.rows_length = float(rows_length);
    k.beta = float(beta);
    k.gain = float(gain);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats value = x[1];
    const Floats rows = value / k.rows_length;
    const Floats exp_avg_sq_row = x[0];
    const Floats new_exp_avg_sq_row = k.beta * exp_avg_sq_row + k.gain * rows;
    x[0] = new_exp_avg_sq_row;
  }
};

struct AdafactorMomentumFactoredStage3 : StageDefaults {
  static constexpr const char* kId = "adafactor_momentum_factored_3_791eead1e9b8";
  static constexpr Walk kWalk = Walk::kTiles;  // over the elements
  static constexpr unsigned kHoldsSigned = 0b100;  // exp_avg
  static constexpr int kSlots = 3;
  static constexpr int kFirstScalar = 1;
  static constexpr int kFirstLength = 2;
  static constexpr int kTerms = 1;
  static constexpr int kLineInputs = 1;
  static constexpr int kFirstOperand = 2;
  static constexpr unsigned kRowOperands = 0b1;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats*, const Floats* lines, Floats* terms) {
    terms[0] = lines[0];
  }
};

struct AdafactorMomentumFactoredStage4 : StageDefaults {
  static constexpr const char* kId = "adafactor_momentum_factored_4_791eead1e9b8";
  static constexpr Walk kWalk = Walk::kLines;  // over the columns
  static constexpr unsigned kReads = 0b101;  // exp_avg_sq_col, scratch
  static constexpr unsigned kWrites = 0b1000;  // scratch
  static constexpr int kSlots = 5;
  static constexpr int kFirstScalar = 1;
  static constexpr int kFirstLength = 2;

  struct Coefficients {
    float columns_length;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double columns_length = tensor.length(kFirstLength + 1);
    k.columns_length = float(columns_length);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats value = x[2];
    const Floats mean_row = value / k.columns_length;
    const Floats exp_avg_sq_col = x[0];
    x[3] = root(mean_row) / root(exp_avg_sq_col);
  }
};

struct AdafactorMomentumFactoredStage5 : StageDefaults {
  static constexpr const char* kId = "adafactor_momentum_factored_5_791eead1e9b8";
  static constexpr Walk kWalk = Walk::kLines;  // over the rows
  static constexpr unsigned kReads = 0b1;  // exp_avg_sq_row
  static constexpr unsigned kWrites = 0b100;  // scratch
  static constexpr int kSlots = 4;
  static constexpr int kFirstScalar = 1;
  static constexpr int kFirstLength = 2;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats exp_avg_sq_row = x[0];
    x[2] = float(1.0) / root(exp_avg_sq_row);
  }
};

struct AdafactorMomentumFactoredStage6 : StageDefaults {
  static constexpr const char* kId = "adafactor_momentum_factored_6_791eead1e9b8";
  static constexpr Walk kWalk = Walk::kTiles;  // over the elements
  static constexpr unsigned kReads = 0b11;  // param, grad
  static constexpr unsigned kHoldsSigned = 0b100;  // exp_avg
  static constexpr int kSlots = 3;
  static constexpr int kFirstScalar = 1;
  static constexpr int kFirstLength = 2;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 2;
  static constexpr int kLineInputs = 2;
  static constexpr int kFirstOperand = 4;
  static constexpr unsigned kRowOperands = 0b1;

  struct Coefficients {
    float grad_factor;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double max_grad_norm = tensor.option(1);
    const double grad_norm = tensor.grad_norm();
    const double tensor_grad_norm = tensor.tensor_grad_norm();
    const double max_tensor_grad_norm = tensor.option(3);
    const double maximize = tensor.option(2);
    const double grad_scale = tensor.option(0);
    const double padded_norm = grad_norm + 1e-06;
    const double clip = select(max_grad_norm != 0.0, select(padded_norm <= max_grad_norm, 1.0, max_grad_norm / padded_norm), 1.0);
    const double padded_norm_2 = tensor_grad_norm + 1e-06;
    const double own_clip = select(padded_norm_2 <= max_tensor_grad_norm, 1.0, max_tensor_grad_norm / padded_norm_2);
    const double clip_2 = select(max_tensor_grad_norm != 0.0, select((own_clip < clip) || (own_clip != own_clip), own_clip, clip), clip);
    const double grad_factor = select(maximize != 0.0, clip_2 * -1.0, clip_2) / grad_scale;
    k.grad_factor = float(grad_factor);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats* lines, Floats* terms) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats d = scaled_grad * lines[0] * lines[1];
    const Floats param = x[0];
    terms[0] = d * d;
    terms[1] = param * param;
  }
};

struct AdafactorMomentumFactoredStage7 : StageDefaults {
  static constexpr const char* kId = "adafactor_momentum_factored_7_791eead1e9b8";
  static constexpr Walk kWalk = Walk::kLines;  // over the columns
  static constexpr unsigned kReads = 0b101;  // exp_avg_sq_col, scratch
  static constexpr unsigned kWrites = 0b10000;  // scratch
  static constexpr int kSlots = 5;
  static constexpr int kFirstScalar = 1;
  static constexpr int kFirstLength = 2;

  struct Coefficients {
    float columns_length;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double columns_length = tensor.length(kFirstLength + 1);
    k.columns_length = float(columns_length);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats value = x[2];
    const Floats mean_row = value / k.columns_length;
    const Floats exp_avg_sq_col = x[0];
    x[4] = root(mean_row) / root(exp_avg_sq_col);
  }
};

struct AdafactorMomentumFactoredStage8 : StageDefaults {
  static constexpr const char* kId = "adafactor_momentum_factored_8_791eead1e9b8";
  static constexpr Walk kWalk = Walk::kLines;  // over the rows
  static constexpr unsigned kReads = 0b1;  // exp_avg_sq_row
  static constexpr unsigned kWrites = 0b1000;  // scratch
  static constexpr int kSlots = 4;
  static constexpr int kFirstScalar = 1;
  static constexpr int kFirstLength = 2;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats exp_avg_sq_row = x[0];
    x[3] = float(1.0) / root(exp_avg_sq_row);
  }
};

struct AdafactorMomentumFactoredStage9 : StageDefaults {
  static constexpr const char* kId = "adafactor_momentum_factored_9_791eead1e9b8";
  static constexpr Walk kWalk = Walk::kTiles;  // over the elements
  static constexpr unsigned kReads = 0b111;  // param, grad, exp_avg
  static constexpr unsigned kWrites = 0b101;  // param, exp_avg
  static constexpr unsigned kHoldsSigned = 0b100;  // exp_avg
  static constexpr int kSlots = 3;
  static constexpr int kFirstScalar = 1;
  static constexpr int kFirstLength = 2;
  static constexpr int kLineInputs = 2;
  static constexpr int kFirstOperand = 6;
  static constexpr unsigned kRowOperands = 0b1;

  struct Coefficients {
    float grad_factor;
    float step_size;
    float beta1;
    float gain;
    float factor;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double step = tensor.step();
    const double max_grad_norm = tensor.option(1);
    const double grad_norm = tensor.grad_norm();
    const double tensor_grad_norm = tensor.tensor_grad_norm();
    const double max_tensor_grad_norm = tensor.option(3);
    const double maximize = tensor.option(2);
    const double grad_scale = tensor.option(0);
    const double tensor_length = tensor.length(kFirstLength + 2);
    const double value = tensor.sum(0);
    const double value_2 = tensor.sum(1);
    const double direction_sq = value / tensor_length;
    const double param_sq = value_2 / tensor_length;
    const double new_RMS = root(param_sq);
    const double shared = 1.0 / root(step);
    const double warmup_init = tensor.option(6);
    const double shared_2 = select(warmup_init != 0.0, 1e-06 * step, 0.01);
    const double relative_lr = select((shared < shared_2) || (shared != shared), shared, shared_2);
    const double relative_step = tensor.option(7);
    const double lr = tensor.option(8);
    const double scale_parameter = tensor.option(9);
    const double eps2 = tensor.option(10);
    const double lr_2 = select(relative_step != 0.0, relative_lr, lr) * select(scale_parameter != 0.0, select((eps2 < new_RMS) || (new_RMS != new_RMS), new_RMS, eps2), 1.0);
    const double clip_threshold = tensor.option(11);
    const double shared_3 = root(direction_sq) / clip_threshold;
    const double step_size = lr_2 / select((1.0 < shared_3) || (shared_3 != shared_3), shared_3, 1.0);
    const double padded_norm = grad_norm + 1e-06;
    const double clip = select(max_grad_norm != 0.0, select(padded_norm <= max_grad_norm, 1.0, max_grad_norm / padded_norm), 1.0);
    const double padded_norm_2 = tensor_grad_norm + 1e-06;
    const double own_clip = select(padded_norm_2 <= max_tensor_grad_norm, 1.0, max_tensor_grad_norm / padded_norm_2);
    const double clip_2 = select(max_tensor_grad_norm != 0.0, select((own_clip < clip) || (own_clip != own_clip), own_clip, clip), clip);
    const double grad_factor = select(maximize != 0.0, clip_2 * -1.0, clip_2) / grad_scale;
    const double beta1 = tensor.option(12);
    const double gain = 1.0 - beta1;
    const double weight_decay = tensor.option(13);
    k.grad_factor = float(grad_factor);
    k.step_size = float(step_size);
    k.beta1 = float(beta1);
    k.gain = float(gain);
    k.factor = float(1.0 - lr_2 * weight_decay);
    tensor.scalar(kFirstScalar + 0) = new_RMS;
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats* lines, Floats*) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats change = k.step_size * (scaled_grad * lines[0] * lines[1]);
    const Floats exp_avg = x[2];
    const Floats new_exp_avg = k.beta1 * exp_avg + k.gain * change;
    const Floats param = x[0];
    const Floats new_param = k.factor * param - new_exp_avg;
    x[0] = new_param;
    x[2] = new_exp_avg;
  }
};

using AdafactorMomentumFactoredStages = List<
    AdafactorMomentumFactoredStage0,
    AdafactorMomentumFactoredStage1,
    AdafactorMomentumFactoredStage2,
    AdafactorMomentumFactoredStage3,
    AdafactorMomentumFactoredStage4,
    AdafactorMomentumFactoredStage5,
    AdafactorMomentumFactoredStage6,
    AdafactorMomentumFactoredStage7,
    AdafactorMomentumFactoredStage8,
    AdafactorMomentumFactoredStage9>;

struct AdafactorWithNormsStage1 : StageDefaults {
  static constexpr const char* kId = "adafactor_with_norms_1_f0bff85c679b";
  static constexpr unsigned kReads = 0b111;  // param, grad, exp_avg_sq
  static constexpr unsigned kWrites = 0b1;  // param
  static constexpr int kSlots = 3;
  static constexpr int kFirstScalar = 1;
  static constexpr int kFirstLength = 2;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
    float grad_factor;
    float step_size;
    float factor;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double step = tensor.step();
    const double max_grad_norm = tensor.option(1);
    const double grad_norm = tensor.grad_norm();
    const double tensor_grad_norm = tensor.tensor_grad_norm();
    const double max_tensor_grad_norm = tensor.option(3);
    const double maximize = tensor.option(2);
    const double grad_scale = tensor.option(0);
    const double tensor_length = tensor.length(kFirstLength + 0);
    const double value = tensor.sum(0);
    const double value_2 = tensor.sum(1);
    const double direction_sq = value / tensor_length;
    const double param_sq = value_2 / tensor_length;
    const double new_RMS = root(param_sq);
    const double shared = 1.0 / root(step);
    const double warmup_init = tensor.option(6);
    const double shared_2 = select(warmup_init != 0.0, 1e-06 * step, 0.01);
    const double relative_lr = select((shared < shared_2) || (shared != shared), shared, shared_2);
    const double relative_step = tensor.option(7);
    const double lr = tensor.option(8);
    const double scale_parameter = tensor.option(9);
    const double eps2 = tensor.option(10);
    const double lr_2 = select(relative_step != 0.0, relative_lr, lr) * select(scale_parameter != 0.0, select((eps2 < new_RMS) || (new_RMS != new_RMS), new_RMS, eps2), 1.0);
    const double clip_threshold = tensor.option(11);
    const double shared_3 = root(direction_sq) / clip_threshold;
    const double step_size = lr_2 / select((1.0 < shared_3) || (shared_3 != shared_3), shared_3, 1.0);
    const double padded_norm = grad_norm + 1e-06;
    const double clip = select(max_grad_norm != 0.0, select(padded_norm <= max_grad_norm, 1.0, max_grad_norm / padded_norm), 1.0);
    const double padded_norm_2 = tensor_grad_norm + 1e-06;
    const double own_clip = select(padded_norm_2 <= max_tensor_grad_norm, 1.0, max_tensor_grad_norm / padded_norm_2);
    const double clip_2 = select(max_tensor_grad_norm != 0.0, select((own_clip < clip) || (own_clip != own_clip), own_clip, clip), clip);
    const double grad_factor = select(maximize != 0.0, clip_2 * -1.0, clip_2) / grad_scale;
    const double weight_decay = tensor.option(12);
    k.grad_factor = float(grad_factor);
    k.step_size = float(step_size);
    k.factor = float(1.0 - lr_2 * weight_decay);
    tensor.scalar(kFirstScalar + 0) = new_RMS;
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats exp_avg_sq = x[2];
    const Floats change = k.step_size * (scaled_grad / root(exp_avg_sq));
    const Floats param = x[0];
    const Floats new_param = k.factor * param - change;
    const Floats update = new_param - param;
    x[0] = new_param;
    terms[0] = new_param * new_param;
    terms[1] = update * update;
  }
};

struct AdafactorFactoredWithNormsStage9 : StageDefaults {
  static constexpr const char* kId = "adafactor_factored_with_norms_9_9fc97c944c82";
  static constexpr Walk kWalk = Walk::kTiles;  // over the elements
  static constexpr unsigned kReads = 0b11;  // param, grad
  static constexpr unsigned kWrites = 0b1;  // param
  static constexpr int kSlots = 2;
  static constexpr int kFirstLength = 1;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 2;
  static constexpr int kLineInputs = 2;
  static constexpr int kFirstOperand = 6;
  static constexpr unsigned kRowOperands = 0b1;
  static constexpr bool kIsRare = true;

  struct Coefficients {
    float grad_factor;
    float step_size;
    float factor;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double step = tensor.step();
    const double max_grad_norm = tensor.option(1);
    const double grad_norm = tensor.grad_norm();
    const double tensor_grad_norm = tensor.tensor_grad_norm();
    const double max_tensor_grad_norm = tensor.option(3);
    const double maximize = tensor.option(2);
    const double grad_scale = tensor.option(0);
    const double tensor_length = tensor.length(kFirstLength + 2);
    const double value = tensor.sum(0);
    const double value_2 = tensor.sum(1);
    const double direction_sq = value / tensor_length;
    const double param_sq = value_2 / tensor_length;
    const double new_RMS = root(param_sq);
    const double shared = 1.0 / root(step);
    const double warmup_init = tensor.option(6);
    const double shared_2 = select(warmup_init != 0.0, 1e-06 * step, 0.01);
    const double relative_lr = select((shared < shared_2) || (shared != shared), shared, shared_2);
    const double relative_step = tensor.option(7);
    const double lr = tensor.option(8);
    const double scale_parameter = tensor.option(9);
    const double eps2 = tensor.option(10);
    const double lr_2 = select(relative_step != 0.0, relative_lr, lr) * select(scale_parameter != 0.0, select((eps2 < new_RMS) || (new_RMS != new_RMS), new_RMS, eps2), 1.0);
    const double clip_threshold = tensor.option(11);
    const double shared_3 = root(direction_sq) / clip_threshold;
    const double step_size = lr_2 / select((1.0 < shared_3) || (shared_3 != shared_3), shared_3, 1.0);
    const double padded_norm = grad_norm + 1e-06;
    const double clip = select(max_grad_norm != 0.0, select(padded_norm <= max_grad_norm, 1.0, max_grad_norm / padded_norm), 1.0);
    const double padded_norm_2 = tensor_grad_norm + 1e-06;
    const double own_clip = select(padded_norm_2 <= max_tensor_grad_norm, 1.0, max_tensor_grad_norm / padded_norm_2);
    const double clip_2 = select(max_tensor_grad_norm != 0.0, select((own_clip < clip) || (own_clip != own_clip), own_clip, clip), clip);
    const double grad_factor = select(maximize != 0.0, clip_2 * -1.0, clip_2) / grad_scale;
    const double weight_decay = tensor.option(12);
    k.grad_factor = float(grad_factor);
    k.step_size = float(step_size);
    k.factor = float(1.0 - lr_2 * weight_decay);
    tensor.scalar(kFirstScalar + 0) = new_RMS;
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats* lines, Floats* terms) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats change = k.step_size * (scaled_grad * lines[0] * lines[1]);
    const Floats param = x[0];
    const Floats new_param = k.factor * param - change;
    const Floats update = new_param - param;
    x[0] = new_param;
    terms[0] = new_param * new_param;
    terms[1] = update * update;
  }
};

using AdafactorFactoredWithNormsStages = List<
    AdafactorFactoredStage0,
    AdafactorFactoredStage1,
    AdafactorFactoredStage2,
    AdafactorFactoredStage3,
    AdafactorFactoredStage4,
    AdafactorFactoredStage5,
    AdafactorFactoredStage6,
    AdafactorFactoredStage7,
    AdafactorFactoredStage8,
    AdafactorFactoredWithNormsStage9>;

struct AdafactorMomentumWithNormsStage1 : StageDefaults {
  static constexpr const char* kId = "adafactor_momentum_with_norms_1_cc826d869d98";
  static constexpr unsigned kReads = 0b1111;  // param, grad, exp_avg, exp_avg_sq
  static constexpr unsigned kWrites = 0b101;  // param, exp_avg
  static constexpr unsigned kHoldsSigned = 0b100;  // exp_avg
  static constexpr int kSlots = 4;
  static constexpr int kFirstScalar = 2;
  static constexpr int kFirstLength = 3;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
    float grad_factor;
    float step_size;
    float beta1;
    float gain;
    float factor;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double step = tensor.step();
    const double max_grad_norm = tensor.option(1);
    const double grad_norm = tensor.grad_norm();
    const double tensor_grad_norm = tensor.tensor_grad_norm();
    const double max_tensor_grad_norm = tensor.option(3);
    const double maximize = tensor.option(2);
    const double grad_scale = tensor.option(0);
    const double tensor_length = tensor.length(kFirstLength + 0);
    const double value = tensor.sum(0);
    const double value_2 = tensor.sum(1);
    const double direction_sq = value / tensor_length;
    const double param_sq = value_2 / tensor_length;
    const double new_RMS = root(param_sq);
    const double shared = 1.0 / root(step);
    const double warmup_init = tensor.option(6);
    const double shared_2 = select(warmup_init != 0.0, 1e-06 * step, 0.01);
    const double relative_lr = select((shared < shared_2) || (shared != shared), shared, shared_2);
    const double relative_step = tensor.option(7);
    const double lr = tensor.option(8);
    const double scale_parameter = tensor.option(9);
    const double eps2 = tensor.option(10);
    const double lr_2 = select(relative_step != 0.0, relative_lr, lr) * select(scale_parameter != 0.0, select((eps2 < new_RMS) || (new_RMS != new_RMS), new_RMS, eps2), 1.0);
    const double clip_threshold = tensor.option(11);
    const double shared_3 = root(direction_sq) / clip_threshold;
    const double step_size = lr_2 / select((1.0 < shared_3) || (shared_3 != shared_3), shared_3, 1.0);
    const double padded_norm = grad_norm + 1e-06;
    const double clip = select(max_grad_norm != 0.0, select(padded_norm <= max_grad_norm, 1.0, max_grad_norm / padded_norm), 1.0);
    const double padded_norm_2 = tensor_grad_norm + 1e-06;
    const double own_clip = select(padded_norm_2 <= max_tensor_grad_norm, 1.0, max_tensor_grad_norm / padded_norm_2);
    const double clip_2 = select(max_tensor_grad_norm != 0.0, select((own_clip < clip) || (own_clip != own_clip), own_clip, clip), clip);
    const double grad_factor = select(maximize != 0.0, clip_2 * -1.0, clip_2) / grad_scale;
    const double beta1 = tensor.option(12);
    const double gain = 1.0 - beta1;
    const double weight_decay = tensor.option(13);
    k.grad_factor = float(grad_factor);
    k.step_size = float(step_size);
    k.beta1 = float(beta1);
    k.gain = float(gain);
    k.factor = float(1.0 - lr_2 * weight_decay);
    tensor.scalar(kFirstScalar + 0) = new_RMS;
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats exp_avg_sq = x[3];
    const Floats change = k.step_size * (scaled_grad / root(exp_avg_sq));
    const Floats exp_avg = x[2];
    const Floats new_exp_avg = k.beta1 * exp_avg + k.gain * change;
    const Floats param = x[0];
    const Floats new_param = k.factor * param - new_exp_avg;
    const Floats update = new_param - param;
    x[0] = new_param;
    x[2] = new_exp_avg;
    terms[0] = new_param * new_param;
    terms[1] = update * update;
  }
};

struct AdafactorMomentumFactoredWithNormsStage9 : StageDefaults {
  static constexpr const char* kId = "adafactor_momentum_factored_with_norms_9_76d6d4dfe7fb";
  static constexpr Walk kWalk = Walk::kTiles;  // over the elements
  static constexpr unsigned kReads = 0b111;  // param, grad, exp_avg
  static constexpr unsigned kWrites = 0b101;  // param, exp_avg
  static constexpr unsigned kHoldsSigned = 0b100;  // exp_avg
  static constexpr int kSlots = 3;
  static constexpr int kFirstScalar = 1;
  static constexpr int kFirstLength = 2;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 2;
  static constexpr int kLineInputs = 2;
  static constexpr int kFirstOperand = 6;
  static constexpr unsigned kRowOperands = 0b1;
  static constexpr bool kIsRare = true;

  struct Coefficients {
    float grad_factor;
    float step_size;
    float beta1;
    float gain;
    float factor;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double step = tensor.step();
    const double max_grad_norm = tensor.option(1);
    const double grad_norm = tensor.grad_norm();
    const double tensor_grad_norm = tensor.tensor_grad_norm();
    const double max_tensor_grad_norm = tensor.option(3);
    const double maximize = tensor.option(2);
    const double grad_scale = tensor.option(0);
    const double tensor_length = tensor.length(kFirstLength + 2);
    const double value = tensor.sum(0);
    const double value_2 = tensor.sum(1);
    const double direction_sq = value / tensor_length;
    const double param_sq = value_2 / tensor_length;
    const double new_RMS = root(param_sq);
    const double shared = 1.0 / root(step);
    const double warmup_init = tensor.option(6);
    const double shared_2 = select(warmup_init != 0.0, 1e-06 * step, 0.01);
    const double relative_lr = select((shared < shared_2) || (shared != shared), shared, shared_2);
    const double relative_step = tensor.option(7);
    const double lr = tensor.option(8);
    const double scale_parameter = tensor.option(9);
    const double eps2 = tensor.option(10);
    const double lr_2 = select(relative_step != 0.0, relative_lr, lr) * select(scale_parameter != 0.0, select((eps2 < new_RMS) || (new_RMS != new_RMS), new_RMS, eps2), 1.0);
    const double clip_threshold = tensor.option(11);
    const double shared_3 = root(direction_sq) / clip_threshold;
    const double step_size = lr_2 / select((1.0 < shared_3) || (shared_3 != shared_3), shared_3, 1.0);
    const double padded_norm = grad_norm + 1e-06;
    const double clip = select(max_grad_norm != 0.0, select(padded_norm <= max_grad_norm, 1.0, max_grad_norm / padded_norm), 1.0);
    const double padded_norm_2 = tensor_grad_norm + 1e-06;
    const double own_clip = select(padded_norm_2 <= max_tensor_grad_norm, 1.0, max_tensor_grad_norm / padded_norm_2);
    const double clip_2 = select(max_tensor_grad_norm != 0.0, select((own_clip < clip) || (own_clip != own_clip), own_clip, clip), clip);
    const double grad_factor = select(maximize != 0.0, clip_2 * -1.0, clip_2) / grad_scale;
    const double beta1 = tensor.option(12);
    const double gain = 1.0 - beta1;
    const double weight_decay = tensor.option(13);
    k.grad_factor = float(grad_factor);
    k.step_size = float(step_size);
    k.beta1 = float(beta1);
    k.gain = float(gain);
    k.factor = float(1.0 - lr_2 * weight_decay);
    tensor.scalar(kFirstScalar + 0) = new_RMS;
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats* lines, Floats* terms) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats change = k.step_size * (scaled_grad * lines[0] * lines[1]);
    const Floats exp_avg = x[2];
    const Floats new_exp_avg = k.beta1 * exp_avg + k.gain * change;
    const Floats param = x[0];
    const Floats new_param = k.factor * param - new_exp_avg;
    const Floats update = new_param - param;
    x[0] = new_param;
    x[2] = new_exp_avg;
    terms[0] = new_param * new_param;
    terms[1] = update * update;
  }
};

using AdafactorMomentumFactoredWithNormsStages = List<
    AdafactorMomentumFactoredStage0,
    AdafactorMomentumFactoredStage1,
    AdafactorMomentumFactoredStage2,
    AdafactorMomentumFactoredStage3,
    AdafactorMomentumFactoredStage4,
    AdafactorMomentumFactoredStage5,
    AdafactorMomentumFactoredStage6,
    AdafactorMomentumFactoredStage7,
    AdafactorMomentumFactoredStage8,
    AdafactorMomentumFactoredWithNormsStage9>;

}  // namespace fusedopt
