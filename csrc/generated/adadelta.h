// Generated from fusedopt.optim.adadelta.AdadeltaRule by `make generate`. Do not edit.
#pragma once

#include "core/stage.h"

namespace fusedopt {

struct AdadeltaStage0 : StageDefaults {
  static constexpr const char* kId = "adadelta_0_b91a4cc19e55";
  static constexpr unsigned kReads = 0b1111;  // param, grad, square_avg, acc_delta
  static constexpr unsigned kWrites = 0b1101;  // param, square_avg, acc_delta
  static constexpr unsigned kHoldsSquares = 0b1100;  // square_avg, acc_delta
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 4;

  struct Coefficients {
    float grad_factor;
    float weight_decay;
    bool has_weight_decay;
    float rho;
    float square_gain;
    float eps;
    float square_gain_2;
    float lr;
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
    const double weight_decay = tensor.option(4);
    const double rho = tensor.option(5);
    const double square_gain = 1.0 - rho;
    const double eps = tensor.option(6);
    const double square_gain_2 = 1.0 - rho;
    const double lr = tensor.option(7);
    k.grad_factor = float(grad_factor);
    k.weight_decay = float(weight_decay);
    k.has_weight_decay = weight_decay != 0.0;
    k.rho = float(rho);
    k.square_gain = float(square_gain);
    k.eps = float(eps);
    k.square_gain_2 = float(square_gain_2);
    k.lr = float(lr);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats param = x[0];
    const Floats g = select(k.has_weight_decay, scaled_grad + k.weight_decay * param, scaled_grad);
    const Floats square_avg = x[2];
    const Floats new_square_avg = k.rho * square_avg + k.square_gain * g * g;
    const Floats acc_delta = x[3];
    const Floats delta = root((acc_delta + k.eps) / (new_square_avg + k.eps)) * g;
    const Floats new_acc_delta = k.rho * acc_delta + k.square_gain_2 * delta * delta;
    const Floats new_param = param - k.lr * delta;
    x[0] = new_param;
    x[2] = new_square_avg;
    x[3] = new_acc_delta;
  }
};

struct AdadeltaWithNormsStage0 : StageDefaults {
  static constexpr const char* kId = "adadelta_with_norms_0_075f3b373448";
  static constexpr unsigned kReads = 0b1111;  // param, grad, square_avg, acc_delta
  static constexpr unsigned kWrites = 0b1101;  // param, square_avg, acc_delta
  static constexpr unsigned kHoldsSquares = 0b1100;  // square_avg, acc_delta
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 4;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
    float grad_factor;
    float weight_decay;
    bool has_weight_decay;
    float rho;
    float square_gain;
    float eps;
    float square_gain_2;
    float lr;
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
    const double weight_decay = tensor.option(4);
    const double rho = tensor.option(5);
    const double square_gain = 1.0 - rho;
    const double eps = tensor.option(6);
    const double square_gain_2 = 1.0 - rho;
    const double lr = tensor.option(7);
    k.grad_factor = float(grad_factor);
    k.weight_decay = float(weight_decay);
    k.has_weight_decay = weight_decay != 0.0;
    k.rho = float(rho);
    k.square_gain = float(square_gain);
    k.eps = float(eps);
    k.square_gain_2 = float(square_gain_2);
    k.lr = float(lr);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats param = x[0];
    const Floats g = select(k.has_weight_decay, scaled_grad + k.weight_decay * param, scaled_grad);
    const Floats square_avg = x[2];
    const Floats new_square_avg = k.rho * square_avg + k.square_gain * g * g;
    const Floats acc_delta = x[3];
    const Floats delta = root((acc_delta + k.eps) / (new_square_avg + k.eps)) * g;
    const Floats new_acc_delta = k.rho * acc_delta + k.square_gain_2 * delta * delta;
    const Floats new_param = param - k.lr * delta;
    const Floats update = new_param - param;
    x[0] = new_param;
    x[2] = new_square_avg;
    x[3] = new_acc_delta;
    terms[0] = new_param * new_param;
    terms[1] = update * update;
  }
};

}  // namespace fusedopt
