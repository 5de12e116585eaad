// Generated from fusedopt.optim.onebit.OnebitAdamRule by `make generate`. Do not edit.
#pragma once

#include "core/stage.h"

namespace fusedopt {

struct OnebitAdamStage0 : StageDefaults {
  static constexpr const char* kId = "onebit_adam_0_c1558d4d8c89";
  static constexpr unsigned kReads = 0b1111;  // param, grad, exp_avg, exp_avg_sq
  static constexpr unsigned kWrites = 0b1101;  // param, exp_avg, exp_avg_sq
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 4;

  struct Coefficients {
    float beta2;
    float square_gain;
    bool frozen;
    float beta1;
    float gain;
    float eps;
    float weight_decay;
    bool has_weight_decay;
    float lr;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double step = tensor.step();
    const double freeze_step = tensor.option(4);
    const bool frozen = freeze_step < step;
    const double beta2 = tensor.option(5);
    const double square_gain = 1.0 - beta2;
    const double beta1 = tensor.option(6);
    const double gain = 1.0 - beta1;
    const double lr = tensor.option(7);
    const double eps = tensor.option(8);
    const double weight_decay = tensor.option(9);
    k.beta2 = float(beta2);
    k.square_gain = float(square_gain);
    k.frozen = frozen;
    k.beta1 = float(beta1);
    k.gain = float(gain);
    k.eps = float(eps);
    k.weight_decay = float(weight_decay);
    k.has_weight_decay = weight_decay != 0.0;
    k.lr = float(lr);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats exp_avg_sq = x[3];
    const Floats grad = x[1];
    const Floats scaled_grad = grad * float(1.0);
    const Floats new_exp_avg_sq = select(k.frozen, exp_avg_sq, k.beta2 * exp_avg_sq + k.square_gain * scaled_grad * scaled_grad);
    const Floats agreed = select(new_exp_avg_sq == float(0.0), splat(float(0.0)), scaled_grad);
    const Floats exp_avg = x[2];
    const Floats new_exp_avg = select(k.frozen, agreed, k.beta1 * exp_avg + k.gain * scaled_grad);
    const Floats param = x[0];
    const Floats direction = new_exp_avg / (root(new_exp_avg_sq) + k.eps);
    const Floats new_param = param - k.lr * select(k.has_weight_decay, direction + k.weight_decay * param, direction);
    x[0] = new_param;
    x[2] = new_exp_avg;
    x[3] = new_exp_avg_sq;
  }
};

struct OnebitAdamWithNormsStage0 : StageDefaults {
  static constexpr const char* kId = "onebit_adam_with_norms_0_d6d8ee454626";
  static constexpr unsigned kReads = 0b1111;  // param, grad, exp_avg, exp_avg_sq
  static constexpr unsigned kWrites = 0b1101;  // param, exp_avg, exp_avg_sq
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 4;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
    float beta2;
    float square_gain;
    bool frozen;
    float beta1;
    float gain;
    float eps;
    float weight_decay;
    bool has_weight_decay;
    float lr;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double step = tensor.step();
    const double freeze_step = tensor.option(4);
    const bool frozen = freeze_step < step;
    const double beta2 = tensor.option(5);
    const double square_gain = 1.0 - beta2;
    const double beta1 = tensor.option(6);
    const double gain = 1.0 - beta1;
    const double lr = tensor.option(7);
    const double eps = tensor.option(8);
    const double weight_decay = tensor.option(9);
    k.beta2 = float(beta2);
    k.square_gain = float(square_gain);
    k.frozen = frozen;
    k.beta1 = float(beta1);
    k.gain = float(gain);
    k.eps = float(eps);
    k.weight_decay = float(weight_decay);
    k.has_weight_decay = weight_decay != 0.0;
    k.lr = float(lr);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats exp_avg_sq = x[3];
    const Floats grad = x[1];
    const Floats scaled_grad = grad * float(1.0);
    const Floats new_exp_avg_sq = select(k.frozen, exp_avg_sq, k.beta2 * exp_avg_sq + k.square_gain * scaled_grad * scaled_grad);
    const Floats agreed = select(new_exp_avg_sq == float(0.0), splat(float(0.0)), scaled_grad);
    const Floats exp_avg = x[2];
    const Floats new_exp_avg = select(k.frozen, agreed, k.beta1 * exp_avg + k.gain * scaled_grad);
    const Floats param = x[0];
    const Floats direction = new_exp_avg / (root(new_exp_avg_sq) + k.eps);
    const Floats new_param = param - k.lr * select(k.has_weight_decay, direction + k.weight_decay * param, direction);
    const Floats update = new_param - param;
    x[0] = new_param;
    x[2] = new_exp_avg;
    x[3] = new_exp_avg_sq;
    terms[0] = new_param * new_param;
    terms[1] = update * update;
  }
};

}  // namespace fusedopt
