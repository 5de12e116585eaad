// Generated from fusedopt.optim.rmsprop.RmspropRule by `make generate`. Do not edit.
#pragma once

#include "core/stage.h"

namespace fusedopt {

struct RmspropStage0 : StageDefaults {
  static constexpr const char* kId = "rmsprop_0_e600e5f8da94";
  static constexpr unsigned kReads = 0b111;  // param, grad, square_avg
  static constexpr unsigned kWrites = 0b101;  // param, square_avg
  static constexpr unsigned kHoldsSquares = 0b100;  // square_avg
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 3;

  struct Coefficients {
    float grad_factor;
    float weight_decay;
    bool has_weight_decay;
    float alpha;
    float square_gain;
    float eps;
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
    const double alpha = tensor.option(5);
    const double square_gain = 1.0 - alpha;
    const double eps = tensor.option(6);
    const double lr = tensor.option(7);
    k.grad_factor = float(grad_factor);
    k.weight_decay = float(weight_decay);
    k.has_weight_decay = weight_decay != 0.0;
    k.alpha = float(alpha);
    k.square_gain = float(square_gain);
    k.eps = float(eps);
    k.lr = float(lr);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats param = x[0];
    const Floats g = select(k.has_weight_decay, scaled_grad + k.weight_decay * param, scaled_grad);
    const Floats square_avg = x[2];
    const Floats new_square_avg = k.alpha * square_avg + k.square_gain * g * g;
    const Floats direction = g / (root(new_square_avg) + k.eps);
    const Floats new_param = param - k.lr * direction;
    x[0] = new_param;
    x[2] = new_square_avg;
  }
};

struct RmspropCenteredStage0 : StageDefaults {
  static constexpr const char* kId = "rmsprop_centered_0_64567215f7db";
  static constexpr unsigned kReads = 0b1111;  // param, grad, square_avg, grad_avg
  static constexpr unsigned kWrites = 0b1101;  // param, square_avg, grad_avg
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 4;

  struct Coefficients {
    float grad_factor;
    float weight_decay;
    bool has_weight_decay;
    float alpha;
    float square_gain;
    float gain;
    float eps;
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
    const double alpha = tensor.option(5);
    const double square_gain = 1.0 - alpha;
    const double gain = 1.0 - alpha;
    const double eps = tensor.option(6);
    const double lr = tensor.option(7);
    k.grad_factor = float(grad_factor);
    k.weight_decay = float(weight_decay);
    k.has_weight_decay = weight_decay != 0.0;
    k.alpha = float(alpha);
    k.square_gain = float(square_gain);
    k.gain = float(gain);
    k.eps = float(eps);
    k.lr = float(lr);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats param = x[0];
    const Floats g = select(k.has_weight_decay, scaled_grad + k.weight_decay * param, scaled_grad);
    const Floats square_avg = x[2];
    const Floats new_square_avg = k.alpha * square_avg + k.square_gain * g * g;
    const Floats grad_avg = x[3];
    const Floats new_grad_avg = k.alpha * grad_avg + k.gain * g;
    const Floats v = new_square_avg - new_grad_avg * new_grad_avg;
    const Floats direction = g / (root(v) + k.eps);
    const Floats new_param = param - k.lr * direction;
    x[0] = new_param;
    x[2] = new_square_avg;
    x[3] = new_grad_avg;
  }
};

struct RmspropMomentumStage0 : StageDefaults {
  static constexpr const char* kId = "rmsprop_momentum_0_ddbe0b7e54b1";
  static constexpr unsigned kReads = 0b1111;  // param, grad, square_avg, momentum_buffer
  static constexpr unsigned kWrites = 0b1101;  // param, square_avg, momentum_buffer
  static constexpr unsigned kHoldsSigned = 0b1000;  // momentum_buffer
  static constexpr unsigned kHoldsSquares = 0b100;  // square_avg
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 4;

  struct Coefficients {
    float grad_factor;
    float weight_decay;
    bool has_weight_decay;
    float alpha;
    float square_gain;
    float eps;
    float momentum;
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
    const double alpha = tensor.option(5);
    const double square_gain = 1.0 - alpha;
    const double eps = tensor.option(6);
    const double momentum = tensor.option(7);
    const double lr = tensor.option(8);
    k.grad_factor = float(grad_factor);
    k.weight_decay = float(weight_decay);
    k.has_weight_decay = weight_decay != 0.0;
    k.alpha = float(alpha);
    k.square_gain = float(square_gain);
    k.eps = float(eps);
    k.momentum = float(momentum);
    k.lr = float(lr);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats param = x[0];
    const Floats g = select(k.has_weight_decay, scaled_grad + k.weight_decay * param, scaled_grad);
    const Floats square_avg = x[2];
    const Floats new_square_avg = k.alpha * square_avg + k.square_gain * g * g;
    const Floats direction = g / (root(new_square_avg) + k.eps);
    const Floats momentum_buffer = x[3];
    const Floats new_momentum_buffer = k.momentum * momentum_buffer + direction;
    const Floats new_param = param - k.lr * new_momentum_buffer;
    x[0] = new_param;
    x[2] = new_square_avg;
    x[3] = new_momentum_buffer;
  }
};

struct RmspropMomentumCenteredStage0 : StageDefaults {
  static constexpr const char* kId = "rmsprop_momentum_centered_0_5e3ec0d1f434";
  static constexpr unsigned kReads = 0b11111;  // param, grad, square_avg, momentum_buffer, grad_avg
  static constexpr unsigned kWrites = 0b11101;  // param, square_avg, momentum_buffer, grad_avg
  static constexpr unsigned kHoldsSigned = 0b1000;  // momentum_buffer
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 5;

  struct Coefficients {
    float grad_factor;
    float weight_decay;
    bool has_weight_decay;
    float alpha;
    float square_gain;
    float gain;
    float eps;
    float momentum;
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
    const double alpha = tensor.option(5);
    const double square_gain = 1.0 - alpha;
    const double gain = 1.0 - alpha;
    const double eps = tensor.option(6);
    const double momentum = tensor.option(7);
    const double lr = tensor.option(8);
    k.grad_factor = float(grad_factor);
    k.weight_decay = float(weight_decay);
    k.has_weight_decay = weight_decay != 0.0;
    k.alpha = float(alpha);
    k.square_gain = float(square_gain);
    k.gain = float(gain);
    k.eps = float(eps);
    k.momentum = float(momentum);
    k.lr = float(lr);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats param = x[0];
    const Floats g = select(k.has_weight_decay, scaled_grad + k.weight_decay * param, scaled_grad);
    const Floats square_avg = x[2];
    const Floats new_square_avg = k.alpha * square_avg + k.square_gain * g * g;
    const Floats grad_avg = x[4];
    const Floats new_grad_avg = k.alpha * grad_avg + k.gain * g;
    const Floats v = new_square_avg - new_grad_avg * new_grad_avg;
    const Floats direction = g / (root(v) + k.eps);
    const Floats momentum_buffer = x[3];
    const Floats new_momentum_buffer = k.momentum * momentum_buffer + direction;
    const Floats new_param = param - k.lr * new_momentum_buffer;
    x[0] = new_param;
    x[2] = new_square_avg;
    x[3] = new_momentum_buffer;
    x[4] = new_grad_avg;
  }
};

struct RmspropWithNormsStage0 : StageDefaults {
  static constexpr const char* kId = "rmsprop_with_norms_0_92414c473485";
  static constexpr unsigned kReads = 0b111;  // param, grad, square_avg
  static constexpr unsigned kWrites = 0b101;  // param, square_avg
  static constexpr unsigned kHoldsSquares = 0b100;  // square_avg
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 3;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
    float grad_factor;
    float weight_decay;
    bool has_weight_decay;
    float alpha;
    float square_gain;
    float eps;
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
    const double alpha = tensor.option(5);
    const double square_gain = 1.0 - alpha;
    const double eps = tensor.option(6);
    const double lr = tensor.option(7);
    k.grad_factor = float(grad_factor);
    k.weight_decay = float(weight_decay);
    k.has_weight_decay = weight_decay != 0.0;
    k.alpha = float(alpha);
    k.square_gain = float(square_gain);
    k.eps = float(eps);
    k.lr = float(lr);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats param = x[0];
    const Floats g = select(k.has_weight_decay, scaled_grad + k.weight_decay * param, scaled_grad);
    const Floats square_avg = x[2];
    const Floats new_square_avg = k.alpha * square_avg + k.square_gain * g * g;
    const Floats direction = g / (root(new_square_avg) + k.eps);
    const Floats new_param = param - k.lr * direction;
    const Floats update = new_param - param;
    x[0] = new_param;
    x[2] = new_square_avg;
    terms[0] = new_param * new_param;
    terms[1] = update * update;
  }
};

struct RmspropCenteredWithNormsStage0 : StageDefaults {
  static constexpr const char* kId = "rmsprop_centered_with_norms_0_3945b0dfaed1";
  static constexpr unsigned kReads = 0b1111;  // param, grad, square_avg, grad_avg
  static constexpr unsigned kWrites = 0b1101;  // param, square_avg, grad_avg
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 4;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
    float grad_factor;
    float weight_decay;
    bool has_weight_decay;
    float alpha;
    float square_gain;
    float gain;
    float eps;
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
    const double alpha = tensor.option(5);
    const double square_gain = 1.0 - alpha;
    const double gain = 1.0 - alpha;
    const double eps = tensor.option(6);
    const double lr = tensor.option(7);
    k.grad_factor = float(grad_factor);
    k.weight_decay = float(weight_decay);
    k.has_weight_decay = weight_decay != 0.0;
    k.alpha = float(alpha);
    k.square_gain = float(square_gain);
    k.gain = float(gain);
    k.eps = float(eps);
    k.lr = float(lr);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats param = x[0];
    const Floats g = select(k.has_weight_decay, scaled_grad + k.weight_decay * param, scaled_grad);
    const Floats square_avg = x[2];
    const Floats new_square_avg = k.alpha * square_avg + k.square_gain * g * g;
    const Floats grad_avg = x[3];
    const Floats new_grad_avg = k.alpha * grad_avg + k.gain * g;
    const Floats v = new_square_avg - new_grad_avg * new_grad_avg;
    const Floats direction = g / (root(v) + k.eps);
    const Floats new_param = param - k.lr * direction;
    const Floats update = new_param - param;
    x[0] = new_param;
    x[2] = new_square_avg;
    x[3] = new_grad_avg;
    terms[0] = new_param * new_param;
    terms[1] = update * update;
  }
};

struct RmspropMomentumWithNormsStage0 : StageDefaults {
  static constexpr const char* kId = "rmsprop_momentum_with_norms_0_48b2b1970af6";
  static constexpr unsigned kReads = 0b1111;  // param, grad, square_avg, momentum_buffer
  static constexpr unsigned kWrites = 0b1101;  // param, square_avg, momentum_buffer
  static constexpr unsigned kHoldsSigned = 0b1000;  // momentum_buffer
  static constexpr unsigned kHoldsSquares = 0b100;  // square_avg
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 4;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
    float grad_factor;
    float weight_decay;
    bool has_weight_decay;
    float alpha;
    float square_gain;
    float eps;
    float momentum;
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
    const double alpha = tensor.option(5);
    const double square_gain = 1.0 - alpha;
    const double eps = tensor.option(6);
    const double momentum = tensor.option(7);
    const double lr = tensor.option(8);
    k.grad_factor = float(grad_factor);
    k.weight_decay = float(weight_decay);
    k.has_weight_decay = weight_decay != 0.0;
    k.alpha = float(alpha);
    k.square_gain = float(square_gain);
    k.eps = float(eps);
    k.momentum = float(momentum);
    k.lr = float(lr);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats param = x[0];
    const Floats g = select(k.has_weight_decay, scaled_grad + k.weight_decay * param, scaled_grad);
    const Floats square_avg = x[2];
    const Floats new_square_avg = k.alpha * square_avg + k.square_gain * g * g;
    const Floats direction = g / (root(new_square_avg) + k.eps);
    const Floats momentum_buffer = x[3];
    const Floats new_momentum_buffer = k.momentum * momentum_buffer + direction;
    const Floats new_param = param - k.lr * new_momentum_buffer;
    const Floats update = new_param - param;
    x[0] = new_param;
    x[2] = new_square_avg;
    x[3] = new_momentum_buffer;
    terms[0] = new_param * new_param;
    terms[1] = update * update;
  }
};

struct RmspropMomentumCenteredWithNormsStage0 : StageDefaults {
  static constexpr const char* kId = "rmsprop_momentum_centered_with_norms_0_609cf1dea1cc";
  static constexpr unsigned kReads = 0b11111;  // param, grad, square_avg, momentum_buffer, grad_avg
  static constexpr unsigned kWrites = 0b11101;  // param, square_avg, momentum_buffer, grad_avg
  static constexpr unsigned kHoldsSigned = 0b1000;  // momentum_buffer
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 5;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
    float grad_factor;
    float weight_decay;
    bool has_weight_decay;
    float alpha;
    float square_gain;
    float gain;
    float eps;
    float momentum;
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
    const double alpha = tensor.option(5);
    const double square_gain = 1.0 - alpha;
    const double gain = 1.0 - alpha;
    const double eps = tensor.option(6);
    const double momentum = tensor.option(7);
    const double lr = tensor.option(8);
    k.grad_factor = float(grad_factor);
    k.weight_decay = float(weight_decay);
    k.has_weight_decay = weight_decay != 0.0;
    k.alpha = float(alpha);
    k.square_gain = float(square_gain);
    k.gain = float(gain);
    k.eps = float(eps);
    k.momentum = float(momentum);
    k.lr = float(lr);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats param = x[0];
    const Floats g = select(k.has_weight_decay, scaled_grad + k.weight_decay * param, scaled_grad);
    const Floats square_avg = x[2];
    const Floats new_square_avg = k.alpha * square_avg + k.square_gain * g * g;
    const Floats grad_avg = x[4];
    const Floats new_grad_avg = k.alpha * grad_avg + k.gain * g;
    const Floats v = new_square_avg - new_grad_avg * new_grad_avg;
    const Floats direction = g / (root(v) + k.eps);
    const Floats momentum_buffer = x[3];
    const Floats new_momentum_buffer = k.momentum * momentum_buffer + direction;
    const Floats new_param = param - k.lr * new_momentum_buffer;
    const Floats update = new_param - param;
    x[0] = new_param;
    x[2] = new_square_avg;
    x[3] = new_momentum_buffer;
    x[4] = new_grad_avg;
    terms[0] = new_param * new_param;
    terms[1] = update * update;
  }
};

}  // namespace fusedopt
