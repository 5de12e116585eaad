// Generated from fusedopt.optim.sm3.Sm3Rule by `make generate`. Do not edit.
#pragma once

#include "core/stage.h"

namespace fusedopt {

struct Sm3Stage0 : StageDefaults {
  static constexpr const char* kId = "sm3_0_ea3d15022f30";
  static constexpr unsigned kReads = 0b111;  // param, grad, accumulator_0
  static constexpr unsigned kWrites = 0b101;  // param, accumulator_0
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 3;

  struct Coefficients {
    float memory;
    float grad_factor;
    float gain;
    float eps;
    float lr;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double beta = tensor.option(4);
    const double memory = select(beta != 0.0, beta, 1.0);
    const double gain = 1.0 - beta;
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
    const double eps = tensor.option(5);
    const double lr = tensor.option(6);
    k.memory = float(memory);
    k.grad_factor = float(grad_factor);
    k.gain = float(gain);
    k.eps = float(eps);
    k.lr = float(lr);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats accumulator_0 = x[2];
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats squares = k.memory * accumulator_0 + k.gain * scaled_grad * scaled_grad;
    const Floats d = scaled_grad / root(squares + k.eps);
    const Floats param = x[0];
    const Floats new_param = param - k.lr * d;
    const Floats new_accumulator_0 = select((squares < accumulator_0) || (accumulator_0 != accumulator_0), accumulator_0, squares);
    x[0] = new_param;
    x[2] = new_accumulator_0;
  }
};

struct Sm3Axes2Stage0 : StageDefaults {
  static constexpr const char* kId = "sm3_axes2_0_89528c22d30e";
  static constexpr Walk kWalk = Walk::kTiles;  // over the elements
  static constexpr unsigned kReads = 0b11;  // param, grad
  static constexpr unsigned kWrites = 0b1;  // param
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 2;
  static constexpr int kTerms = 2;
  static constexpr unsigned kPeaks = 0b11;
  static constexpr int kLineInputs = 2;
  static constexpr unsigned kRowOperands = 0b101;

  struct Coefficients {
    float memory;
    float grad_factor;
    float gain;
    float eps;
    float lr;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double beta = tensor.option(4);
    const double memory = select(beta != 0.0, beta, 1.0);
    const double gain = 1.0 - beta;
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
    const double eps = tensor.option(5);
    const double lr = tensor.option(6);
    k.memory = float(memory);
    k.grad_factor = float(grad_factor);
    k.gain = float(gain);
    k.eps = float(eps);
    k.lr = float(lr);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats* lines, Floats* terms) {
    const Floats shared = lines[0];
    const Floats least = select((shared < lines[1]) || (shared != shared), shared, lines[1]);
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats squares = k.memory * least + k.gain * scaled_grad * scaled_grad;
    const Floats d = scaled_grad / root(squares + k.eps);
    const Floats param = x[0];
    const Floats new_param = param - k.lr * d;
    x[0] = new_param;
    terms[0] = magnitude(squares);
    terms[1] = magnitude(squares);
  }
};

struct Sm3Axes2Stage1 : StageDefaults {
  static constexpr const char* kId = "sm3_axes2_1_89528c22d30e";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis0
  static constexpr unsigned kReads = 0b11;  // accumulator_0, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_0
  static constexpr int kSlots = 2;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_0 = x[0];
    const Floats new_accumulator_0 = select((highest < accumulator_0) || (accumulator_0 != accumulator_0), accumulator_0, highest);
    x[0] = new_accumulator_0;
  }
};

struct Sm3Axes2Stage2 : StageDefaults {
  static constexpr const char* kId = "sm3_axes2_2_89528c22d30e";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis1
  static constexpr unsigned kReads = 0b11;  // accumulator_1, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_1
  static constexpr int kSlots = 2;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_1 = x[0];
    const Floats new_accumulator_1 = select((highest < accumulator_1) || (accumulator_1 != accumulator_1), accumulator_1, highest);
    x[0] = new_accumulator_1;
  }
};

using Sm3Axes2Stages = List<
    Sm3Axes2Stage0,
    Sm3Axes2Stage1,
    Sm3Axes2Stage2>;

struct Sm3Axes3Stage0 : StageDefaults {
  static constexpr const char* kId = "sm3_axes3_0_12b101e36658";
  static constexpr Walk kWalk = Walk::kTiles;  // over the elements
  static constexpr unsigned kReads = 0b11;  // param, grad
  static constexpr unsigned kWrites = 0b1;  // param
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 2;
  static constexpr int kTerms = 3;
  static constexpr unsigned kPeaks = 0b111;
  static constexpr int kLineInputs = 3;
  static constexpr unsigned kRowOperands = 0b1001;

  struct Coefficients {
    float memory;
    float grad_factor;
    float gain;
    float eps;
    float lr;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double beta = tensor.option(4);
    const double memory = select(beta != 0.0, beta, 1.0);
    const double gain = 1.0 - beta;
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
    const double eps = tensor.option(5);
    const double lr = tensor.option(6);
    k.memory = float(memory);
    k.grad_factor = float(grad_factor);
    k.gain = float(gain);
    k.eps = float(eps);
    k.lr = float(lr);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats* lines, Floats* terms) {
    const Floats shared = lines[0];
    const Floats shared_2 = select((shared < lines[1]) || (shared != shared), shared, lines[1]);
    const Floats least = select((shared_2 < lines[2]) || (shared_2 != shared_2), shared_2, lines[2]);
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats squares = k.memory * least + k.gain * scaled_grad * scaled_grad;
    const Floats d = scaled_grad / root(squares + k.eps);
    const Floats param = x[0];
    const Floats new_param = param - k.lr * d;
    x[0] = new_param;
    terms[0] = magnitude(squares);
    terms[1] = magnitude(squares);
    terms[2] = magnitude(squares);
  }
};

struct Sm3Axes3Stage1 : StageDefaults {
  static constexpr const char* kId = "sm3_axes3_1_12b101e36658";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis0
  static constexpr unsigned kReads = 0b11;  // accumulator_0, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_0
  static constexpr int kSlots = 2;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_0 = x[0];
    const Floats new_accumulator_0 = select((highest < accumulator_0) || (accumulator_0 != accumulator_0), accumulator_0, highest);
    x[0] = new_accumulator_0;
  }
};

struct Sm3Axes3Stage2 : StageDefaults {
  static constexpr const char* kId = "sm3_axes3_2_12b101e36658";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis1
  static constexpr unsigned kReads = 0b11;  // accumulator_1, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_1
  static constexpr int kSlots = 2;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_1 = x[0];
    const Floats new_accumulator_1 = select((highest < accumulator_1) || (accumulator_1 != accumulator_1), accumulator_1, highest);
    x[0] = new_accumulator_1;
  }
};

struct Sm3Axes3Stage3 : StageDefaults {
  static constexpr const char* kId = "sm3_axes3_3_12b101e36658";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis2
  static constexpr unsigned kReads = 0b11;  // accumulator_2, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_2
  static constexpr int kSlots = 2;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_2 = x[0];
    const Floats new_accumulator_2 = select((highest < accumulator_2) || (accumulator_2 != accumulator_2), accumulator_2, highest);
    x[0] = new_accumulator_2;
  }
};

using Sm3Axes3Stages = List<
    Sm3Axes3Stage0,
    Sm3Axes3Stage1,
    Sm3Axes3Stage2,
    Sm3Axes3Stage3>;

struct Sm3Axes4Stage0 : StageDefaults {
  static constexpr const char* kId = "sm3_axes4_0_e6855dabd710";
  static constexpr Walk kWalk = Walk::kTiles;  // over the elements
  static constexpr unsigned kReads = 0b11;  // param, grad
  static constexpr unsigned kWrites = 0b1;  // param
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 2;
  static constexpr int kTerms = 4;
  static constexpr unsigned kPeaks = 0b1111;
  static constexpr int kLineInputs = 4;
  static constexpr unsigned kRowOperands = 0b10001;

  struct Coefficients {
    float memory;
    float grad_factor;
    float gain;
    float eps;
    float lr;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double beta = tensor.option(4);
    const double memory = select(beta != 0.0, beta, 1.0);
    const double gain = 1.0 - beta;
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
    const double eps = tensor.option(5);
    const double lr = tensor.option(6);
    k.memory = float(memory);
    k.grad_factor = float(grad_factor);
    k.gain = float(gain);
    k.eps = float(eps);
    k.lr = float(lr);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats* lines, Floats* terms) {
    const Floats shared = lines[0];
    const Floats shared_2 = select((shared < lines[1]) || (shared != shared), shared, lines[1]);
    const Floats shared_3 = select((shared_2 < lines[2]) || (shared_2 != shared_2), shared_2, lines[2]);
    const Floats least = select((shared_3 < lines[3]) || (shared_3 != shared_3), shared_3, lines[3]);
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats squares = k.memory * least + k.gain * scaled_grad * scaled_grad;
    const Floats d = scaled_grad / root(squares + k.eps);
    const Floats param = x[0];
    const Floats new_param = param - k.lr * d;
    x[0] = new_param;
    terms[0] = magnitude(squares);
    terms[1] = magnitude(squares);
    terms[2] = magnitude(squares);
    terms[3] = magnitude(squares);
  }
};

struct Sm3Axes4Stage1 : StageDefaults {
  static constexpr const char* kId = "sm3_axes4_1_e6855dabd710";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis0
  static constexpr unsigned kReads = 0b11;  // accumulator_0, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_0
  static constexpr int kSlots = 2;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_0 = x[0];
    const Floats new_accumulator_0 = select((highest < accumulator_0) || (accumulator_0 != accumulator_0), accumulator_0, highest);
    x[0] = new_accumulator_0;
  }
};

struct Sm3Axes4Stage2 : StageDefaults {
  static constexpr const char* kId = "sm3_axes4_2_e6855dabd710";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis1
  static constexpr unsigned kReads = 0b11;  // accumulator_1, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_1
  static constexpr int kSlots = 2;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_1 = x[0];
    const Floats new_accumulator_1 = select((highest < accumulator_1) || (accumulator_1 != accumulator_1), accumulator_1, highest);
    x[0] = new_accumulator_1;
  }
};

struct Sm3Axes4Stage3 : StageDefaults {
  static constexpr const char* kId = "sm3_axes4_3_e6855dabd710";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis2
  static constexpr unsigned kReads = 0b11;  // accumulator_2, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_2
  static constexpr int kSlots = 2;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_2 = x[0];
    const Floats new_accumulator_2 = select((highest < accumulator_2) || (accumulator_2 != accumulator_2), accumulator_2, highest);
    x[0] = new_accumulator_2;
  }
};

struct Sm3Axes4Stage4 : StageDefaults {
  static constexpr const char* kId = "sm3_axes4_4_e6855dabd710";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis3
  static constexpr unsigned kReads = 0b11;  // accumulator_3, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_3
  static constexpr int kSlots = 2;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_3 = x[0];
    const Floats new_accumulator_3 = select((highest < accumulator_3) || (accumulator_3 != accumulator_3), accumulator_3, highest);
    x[0] = new_accumulator_3;
  }
};

using Sm3Axes4Stages = List<
    Sm3Axes4Stage0,
    Sm3Axes4Stage1,
    Sm3Axes4Stage2,
    Sm3Axes4Stage3,
    Sm3Axes4Stage4>;

struct Sm3Axes5Stage0 : StageDefaults {
  static constexpr const char* kId = "sm3_axes5_0_7deaaf1e2bc6";
  static constexpr Walk kWalk = Walk::kTiles;  // over the elements
  static constexpr unsigned kReads = 0b11;  // param, grad
  static constexpr unsigned kWrites = 0b1;  // param
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 2;
  static constexpr int kTerms = 5;
  static constexpr unsigned kPeaks = 0b11111;
  static constexpr int kLineInputs = 5;
  static constexpr unsigned kRowOperands = 0b100001;

  struct Coefficients {
    float memory;
    float grad_factor;
    float gain;
    float eps;
    float lr;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double beta = tensor.option(4);
    const double memory = select(beta != 0.0, beta, 1.0);
    const double gain = 1.0 - beta;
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
    const double eps = tensor.option(5);
    const double lr = tensor.option(6);
    k.memory = float(memory);
    k.grad_factor = float(grad_factor);
    k.gain = float(gain);
    k.eps = float(eps);
    k.lr = float(lr);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats* lines, Floats* terms) {
    const Floats shared = lines[0];
    const Floats shared_2 = select((shared < lines[1]) || (shared != shared), shared, lines[1]);
    const Floats shared_3 = select((shared_2 < lines[2]) || (shared_2 != shared_2), shared_2, lines[2]);
    const Floats shared_4 = select((shared_3 < lines[3]) || (shared_3 != shared_3), shared_3, lines[3]);
    const Floats least = select((shared_4 < lines[4]) || (shared_4 != shared_4), shared_4, lines[4]);
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats squares = k.memory * least + k.gain * scaled_grad * scaled_grad;
    const Floats d = scaled_grad / root(squares + k.eps);
    const Floats param = x[0];
    const Floats new_param = param - k.lr * d;
    x[0] = new_param;
    terms[0] = magnitude(squares);
    terms[1] = magnitude(squares);
    terms[2] = magnitude(squares);
    terms[3] = magnitude(squares);
    terms[4] = magnitude(squares);
  }
};

struct Sm3Axes5Stage1 : StageDefaults {
  static constexpr const char* kId = "sm3_axes5_1_7deaaf1e2bc6";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis0
  static constexpr unsigned kReads = 0b11;  // accumulator_0, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_0
  static constexpr int kSlots = 2;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_0 = x[0];
    const Floats new_accumulator_0 = select((highest < accumulator_0) || (accumulator_0 != accumulator_0), accumulator_0, highest);
    x[0] = new_accumulator_0;
  }
};

struct Sm3Axes5Stage2 : StageDefaults {
  static constexpr const char* kId = "sm3_axes5_2_7deaaf1e2bc6";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis1
  static constexpr unsigned kReads = 0b11;  // accumulator_1, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_1
  static constexpr int kSlots = 2;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_1 = x[0];
    const Floats new_accumulator_1 = select((highest < accumulator_1) || (accumulator_1 != accumulator_1), accumulator_1, highest);
    x[0] = new_accumulator_1;
  }
};

struct Sm3Axes5Stage3 : StageDefaults {
  static constexpr const char* kId = "sm3_axes5_3_7deaaf1e2bc6";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis2
  static constexpr unsigned kReads = 0b11;  // accumulator_2, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_2
  static constexpr int kSlots = 2;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_2 = x[0];
    const Floats new_accumulator_2 = select((highest < accumulator_2) || (accumulator_2 != accumulator_2), accumulator_2, highest);
    x[0] = new_accumulator_2;
  }
};

struct Sm3Axes5Stage4 : StageDefaults {
  static constexpr const char* kId = "sm3_axes5_4_7deaaf1e2bc6";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis3
  static constexpr unsigned kReads = 0b11;  // accumulator_3, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_3
  static constexpr int kSlots = 2;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_3 = x[0];
    const Floats new_accumulator_3 = select((highest < accumulator_3) || (accumulator_3 != accumulator_3), accumulator_3, highest);
    x[0] = new_accumulator_3;
  }
};

struct Sm3Axes5Stage5 : StageDefaults {
  static constexpr const char* kId = "sm3_axes5_5_7deaaf1e2bc6";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis4
  static constexpr unsigned kReads = 0b11;  // accumulator_4, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_4
  static constexpr int kSlots = 2;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_4 = x[0];
    const Floats new_accumulator_4 = select((highest < accumulator_4) || (accumulator_4 != accumulator_4), accumulator_4, highest);
    x[0] = new_accumulator_4;
  }
};

using Sm3Axes5Stages = List<
    Sm3Axes5Stage0,
    Sm3Axes5Stage1,
    Sm3Axes5Stage2,
    Sm3Axes5Stage3,
    Sm3Axes5Stage4,
    Sm3Axes5Stage5>;

struct Sm3MomentumStage0 : StageDefaults {
  static constexpr const char* kId = "sm3_momentum_0_4735f21d1b07";
  static constexpr unsigned kReads = 0b1111;  // param, grad, momentum_buffer, accumulator_0
  static constexpr unsigned kWrites = 0b1101;  // param, momentum_buffer, accumulator_0
  static constexpr unsigned kHoldsSigned = 0b100;  // momentum_buffer
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 4;

  struct Coefficients {
    float memory;
    float grad_factor;
    float gain;
    float eps;
    float momentum;
    float gain_2;
    float lr;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double beta = tensor.option(4);
    const double memory = select(beta != 0.0, beta, 1.0);
    const double gain = 1.0 - beta;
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
    const double eps = tensor.option(5);
    const double momentum = tensor.option(6);
    const double gain_2 = 1.0 - momentum;
    const double lr = tensor.option(7);
    k.memory = float(memory);
    k.grad_factor = float(grad_factor);
    k.gain = float(gain);
    k.eps = float(eps);
    k.momentum = float(momentum);
    k.gain_2 = float(gain_2);
    k.lr = float(lr);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats accumulator_0 = x[3];
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats squares = k.memory * accumulator_0 + k.gain * scaled_grad * scaled_grad;
    const Floats d = scaled_grad / root(squares + k.eps);
    const Floats momentum_buffer = x[2];
    const Floats new_momentum_buffer = k.momentum * momentum_buffer + k.gain_2 * d;
    const Floats param = x[0];
    const Floats new_param = param - k.lr * new_momentum_buffer;
    const Floats new_accumulator_0 = select((squares < accumulator_0) || (accumulator_0 != accumulator_0), accumulator_0, squares);
    x[0] = new_param;
    x[2] = new_momentum_buffer;
    x[3] = new_accumulator_0;
  }
};

struct Sm3MomentumAxes2Stage0 : StageDefaults {
  static constexpr const char* kId = "sm3_momentum_axes2_0_5b436ee1f8f8";
  static constexpr Walk kWalk = Walk::kTiles;  // over the elements
  static constexpr unsigned kReads = 0b111;  // param, grad, momentum_buffer
  static constexpr unsigned kWrites = 0b101;  // param, momentum_buffer
  static constexpr unsigned kHoldsSigned = 0b100;  // momentum_buffer
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 3;
  static constexpr int kTerms = 2;
  static constexpr unsigned kPeaks = 0b11;
  static constexpr int kLineInputs = 2;
  static constexpr unsigned kRowOperands = 0b101;

  struct Coefficients {
    float memory;
    float grad_factor;
    float gain;
    float eps;
    float momentum;
    float gain_2;
    float lr;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double beta = tensor.option(4);
    const double memory = select(beta != 0.0, beta, 1.0);
    const double gain = 1.0 - beta;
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
    const double eps = tensor.option(5);
    const double momentum = tensor.option(6);
    const double gain_2 = 1.0 - momentum;
    const double lr = tensor.option(7);
    k.memory = float(memory);
    k.grad_factor = float(grad_factor);
    k.gain = float(gain);
    k.eps = float(eps);
    k.momentum = float(momentum);
    k.gain_2 = float(gain_2);
    k.lr = float(lr);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats* lines, Floats* terms) {
    const Floats shared = lines[0];
    const Floats least = select((shared < lines[1]) || (shared != shared), shared, lines[1]);
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats squares = k.memory * least + k.gain * scaled_grad * scaled_grad;
    const Floats d = scaled_grad / root(squares + k.eps);
    const Floats momentum_buffer = x[2];
    const Floats new_momentum_buffer = k.momentum * momentum_buffer + k.gain_2 * d;
    const Floats param = x[0];
    const Floats new_param = param - k.lr * new_momentum_buffer;
    x[0] = new_param;
    x[2] = new_momentum_buffer;
    terms[0] = magnitude(squares);
    terms[1] = magnitude(squares);
  }
};

struct Sm3MomentumAxes2Stage1 : StageDefaults {
  static constexpr const char* kId = "sm3_momentum_axes2_1_5b436ee1f8f8";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis0
  static constexpr unsigned kReads = 0b11;  // accumulator_0, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_0
  static constexpr int kSlots = 2;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_0 = x[0];
    const Floats new_accumulator_0 = select((highest < accumulator_0) || (accumulator_0 != accumulator_0), accumulator_0, highest);
    x[0] = new_accumulator_0;
  }
};

struct Sm3MomentumAxes2Stage2 : StageDefaults {
  static constexpr const char* kId = "sm3_momentum_axes2_2_5b436ee1f8f8";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis1
  static constexpr unsigned kReads = 0b11;  // accumulator_1, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_1
  static constexpr int kSlots = 2;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_1 = x[0];
    const Floats new_accumulator_1 = select((highest < accumulator_1) || (accumulator_1 != accumulator_1), accumulator_1, highest);
    x[0] = new_accumulator_1;
  }
};

using Sm3MomentumAxes2Stages = List<
    Sm3MomentumAxes2Stage0,
    Sm3MomentumAxes2Stage1,
    Sm3MomentumAxes2Stage2>;

struct Sm3MomentumAxes3Stage0 : StageDefaults {
  static constexpr const char* kId = "sm3_momentum_axes3_0_ba1ef5133dfe";
  static constexpr Walk kWalk = Walk::kTiles;  // over the elements
  static constexpr unsigned kReads = 0b111;  // param, grad, momentum_buffer
  static constexpr unsigned kWrites = 0b101;  // param, momentum_buffer
  static constexpr unsigned kHoldsSigned = 0b100;  // momentum_buffer
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 3;
  static constexpr int kTerms = 3;
  static constexpr unsigned kPeaks = 0b111;
  static constexpr int kLineInputs = 3;
  static constexpr unsigned kRowOperands = 0b1001;

  struct Coefficients {
    float memory;
    float grad_factor;
    float gain;
    float eps;
    float momentum;
    float gain_2;
    float lr;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double beta = tensor.option(4);
    const double memory = select(beta != 0.0, beta, 1.0);
    const double gain = 1.0 - beta;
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
    const double eps = tensor.option(5);
    const double momentum = tensor.option(6);
    const double gain_2 = 1.0 - momentum;
    const double lr = tensor.option(7);
    k.memory = float(memory);
    k.grad_factor = float(grad_factor);
    k.gain = float(gain);
    k.eps = float(eps);
    k.momentum = float(momentum);
    k.gain_2 = float(gain_2);
    k.lr = float(lr);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats* lines, Floats* terms) {
    const Floats shared = lines[0];
    const Floats shared_2 = select((shared < lines[1]) || (shared != shared), shared, lines[1]);
    const Floats least = select((shared_2 < lines[2]) || (shared_2 != shared_2), shared_2, lines[2]);
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats squares = k.memory * least + k.gain * scaled_grad * scaled_grad;
    const Floats d = scaled_grad / root(squares + k.eps);
    const Floats momentum_buffer = x[2];
    const Floats new_momentum_buffer = k.momentum * momentum_buffer + k.gain_2 * d;
    const Floats param = x[0];
    const Floats new_param = param - k.lr * new_momentum_buffer;
    x[0] = new_param;
    x[2] = new_momentum_buffer;
    terms[0] = magnitude(squares);
    terms[1] = magnitude(squares);
    terms[2] = magnitude(squares);
  }
};

struct Sm3MomentumAxes3Stage1 : StageDefaults {
  static constexpr const char* kId = "sm3_momentum_axes3_1_ba1ef5133dfe";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis0
  static constexpr unsigned kReads = 0b11;  // accumulator_0, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_0
  static constexpr int kSlots = 2;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_0 = x[0];
    const Floats new_accumulator_0 = select((highest < accumulator_0) || (accumulator_0 != accumulator_0), accumulator_0, highest);
    x[0] = new_accumulator_0;
  }
};

struct Sm3MomentumAxes3Stage2 : StageDefaults {
  static constexpr const char* kId = "sm3_momentum_axes3_2_ba1ef5133dfe";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis1
  static constexpr unsigned kReads = 0b11;  // accumulator_1, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_1
  static constexpr int kSlots = 2;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_1 = x[0];
    const Floats new_accumulator_1 = select((highest < accumulator_1) || (accumulator_1 != accumulator_1), accumulator_1, highest);
    x[0] = new_accumulator_1;
  }
};

struct Sm3MomentumAxes3Stage3 : StageDefaults {
  static constexpr const char* kId = "sm3_momentum_axes3_3_ba1ef5133dfe";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis2
  static constexpr unsigned kReads = 0b11;  // accumulator_2, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_2
  static constexpr int kSlots = 2;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_2 = x[0];
    const Floats new_accumulator_2 = select((highest < accumulator_2) || (accumulator_2 != accumulator_2), accumulator_2, highest);
    x[0] = new_accumulator_2;
  }
};

using Sm3MomentumAxes3Stages = List<
    Sm3MomentumAxes3Stage0,
    Sm3MomentumAxes3Stage1,
    Sm3MomentumAxes3Stage2,
    Sm3MomentumAxes3Stage3>;

struct Sm3MomentumAxes4Stage0 : StageDefaults {
  static constexpr const char* kId = "sm3_momentum_axes4_0_0e0b6d7c0c9b";
  static constexpr Walk kWalk = Walk::kTiles;  // over the elements
  static constexpr unsigned kReads = 0b111;  // param, grad, momentum_buffer
  static constexpr unsigned kWrites = 0b101;  // param, momentum_buffer
  static constexpr unsigned kHoldsSigned = 0b100;  // momentum_buffer
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 3;
  static constexpr int kTerms = 4;
  static constexpr unsigned kPeaks = 0b1111;
  static constexpr int kLineInputs = 4;
  static constexpr unsigned kRowOperands = 0b10001;

  struct Coefficients {
    float memory;
    float grad_factor;
    float gain;
    float eps;
    float momentum;
    float gain_2;
    float lr;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double beta = tensor.option(4);
    const double memory = select(beta != 0.0, beta, 1.0);
    const double gain = 1.0 - beta;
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
    const double eps = tensor.option(5);
    const double momentum = tensor.option(6);
    const double gain_2 = 1.0 - momentum;
    const double lr = tensor.option(7);
    k.memory = float(memory);
    k.grad_factor = float(grad_factor);
    k.gain = float(gain);
    k.eps = float(eps);
    k.momentum = float(momentum);
    k.gain_2 = float(gain_2);
    k.lr = float(lr);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats* lines, Floats* terms) {
    const Floats shared = lines[0];
    const Floats shared_2 = select((shared < lines[1]) || (shared != shared), shared, lines[1]);
    const Floats shared_3 = select((shared_2 < lines[2]) || (shared_2 != shared_2), shared_2, lines[2]);
    const Floats least = select((shared_3 < lines[3]) || (shared_3 != shared_3), shared_3, lines[3]);
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats squares = k.memory * least + k.gain * scaled_grad * scaled_grad;
    const Floats d = scaled_grad / root(squares + k.eps);
    const Floats momentum_buffer = x[2];
    const Floats new_momentum_buffer = k.momentum * momentum_buffer + k.gain_2 * d;
    const Floats param = x[0];
    const Floats new_param = param - k.lr * new_momentum_buffer;
    x[0] = new_param;
    x[2] = new_momentum_buffer;
    terms[0] = magnitude(squares);
    terms[1] = magnitude(squares);
    terms[2] = magnitude(squares);
    terms[3] = magnitude(squares);
  }
};

struct Sm3MomentumAxes4Stage1 : StageDefaults {
  static constexpr const char* kId = "sm3_momentum_axes4_1_0e0b6d7c0c9b";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis0
  static constexpr unsigned kReads = 0b11;  // accumulator_0, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_0
  static constexpr int kSlots = 2;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_0 = x[0];
    const Floats new_accumulator_0 = select((highest < accumulator_0) || (accumulator_0 != accumulator_0), accumulator_0, highest);
    x[0] = new_accumulator_0;
  }
};

struct Sm3MomentumAxes4Stage2 : StageDefaults {
  static constexpr const char* kId = "sm3_momentum_axes4_2_0e0b6d7c0c9b";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis1
  static constexpr unsigned kReads = 0b11;  // accumulator_1, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_1
  static constexpr int kSlots = 2;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_1 = x[0];
    const Floats new_accumulator_1 = select((highest < accumulator_1) || (accumulator_1 != accumulator_1), accumulator_1, highest);
    x[0] = new_accumulator_1;
  }
};

struct Sm3MomentumAxes4Stage3 : StageDefaults {
  static constexpr const char* kId = "sm3_momentum_axes4_3_0e0b6d7c0c9b";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis2
  static constexpr unsigned kReads = 0b11;  // accumulator_2, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_2
  static constexpr int kSlots = 2;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_2 = x[0];
    const Floats new_accumulator_2 = select((highest < accumulator_2) || (accumulator_2 != accumulator_2), accumulator_2, highest);
    x[0] = new_accumulator_2;
  }
};

struct Sm3MomentumAxes4Stage4 : StageDefaults {
  static constexpr const char* kId = "sm3_momentum_axes4_4_0e0b6d7c0c9b";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis3
  static constexpr unsigned kReads = 0b11;  // accumulator_3, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_3
  static constexpr int kSlots = 2;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_3 = x[0];
    const Floats new_accumulator_3 = select((highest < accumulator_3) || (accumulator_3 != accumulator_3), accumulator_3, highest);
    x[0] = new_accumulator_3;
  }
};

using Sm3MomentumAxes4Stages = List<
    Sm3MomentumAxes4Stage0,
    Sm3MomentumAxes4Stage1,
    Sm3MomentumAxes4Stage2,
    Sm3MomentumAxes4Stage3,
    Sm3MomentumAxes4Stage4>;

struct Sm3MomentumAxes5Stage0 : StageDefaults {
  static constexpr const char* kId = "sm3_momentum_axes5_0_e76605ee8750";
  static constexpr Walk kWalk = Walk::kTiles;  // over the elements
  static constexpr unsigned kReads = 0b111;  // param, grad, momentum_buffer
  static constexpr unsigned kWrites = 0b101;  // param, momentum_buffer
  static constexpr unsigned kHoldsSigned = 0b100;  // momentum_buffer
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 3;
  static constexpr int kTerms = 5;
  static constexpr unsigned kPeaks = 0b11111;
  static constexpr int kLineInputs = 5;
  static constexpr unsigned kRowOperands = 0b100001;

  struct Coefficients {
    float memory;
    float grad_factor;
    float gain;
    float eps;
    float momentum;
    float gain_2;
    float lr;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double beta = tensor.option(4);
    const double memory = select(beta != 0.0, beta, 1.0);
    const double gain = 1.0 - beta;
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
    const double eps = tensor.option(5);
    const double momentum = tensor.option(6);
    const double gain_2 = 1.0 - momentum;
    const double lr = tensor.option(7);
    k.memory = float(memory);
    k.grad_factor = float(grad_factor);
    k.gain = float(gain);
    k.eps = float(eps);
    k.momentum = float(momentum);
    k.gain_2 = float(gain_2);
    k.lr = float(lr);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats* lines, Floats* terms) {
    const Floats shared = lines[0];
    const Floats shared_2 = select((shared < lines[1]) || (shared != shared), shared, lines[1]);
    const Floats shared_3 = select((shared_2 < lines[2]) || (shared_2 != shared_2), shared_2, lines[2]);
    const Floats shared_4 = select((shared_3 < lines[3]) || (shared_3 != shared_3), shared_3, lines[3]);
    const Floats least = select((shared_4 < lines[4]) || (shared_4 != shared_4), shared_4, lines[4]);
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats squares = k.memory * least + k.gain * scaled_grad * scaled_grad;
    const Floats d = scaled_grad / root(squares + k.eps);
    const Floats momentum_buffer = x[2];
    const Floats new_momentum_buffer = k.momentum * momentum_buffer + k.gain_2 * d;
    const Floats param = x[0];
    const Floats new_param = param - k.lr * new_momentum_buffer;
    x[0] = new_param;
    x[2] = new_momentum_buffer;
    terms[0] = magnitude(squares);
    terms[1] = magnitude(squares);
    terms[2] = magnitude(squares);
    terms[3] = magnitude(squares);
    terms[4] = magnitude(squares);
  }
};

struct Sm3MomentumAxes5Stage1 : StageDefaults {
  static constexpr const char* kId = "sm3_momentum_axes5_1_e76605ee8750";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis0
  static constexpr unsigned kReads = 0b11;  // accumulator_0, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_0
  static constexpr int kSlots = 2;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_0 = x[0];
    const Floats new_accumulator_0 = select((highest < accumulator_0) || (accumulator_0 != accumulator_0), accumulator_0, highest);
    x[0] = new_accumulator_0;
  }
};

struct Sm3MomentumAxes5Stage2 : StageDefaults {
  static constexpr const char* kId = "sm3_momentum_axes5_2_e76605ee8750";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis1
  static constexpr unsigned kReads = 0b11;  // accumulator_1, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_1
  static constexpr int kSlots = 2;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_1 = x[0];
    const Floats new_accumulator_1 = select((highest < accumulator_1) || (accumulator_1 != accumulator_1), accumulator_1, highest);
    x[0] = new_accumulator_1;
  }
};

struct Sm3MomentumAxes5Stage3 : StageDefaults {
  static constexpr const char* kId = "sm3_momentum_axes5_3_e76605ee8750";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis2
  static constexpr unsigned kReads = 0b11;  // accumulator_2, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_2
  static constexpr int kSlots = 2;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_2 = x[0];
    const Floats new_accumulator_2 = select((highest < accumulator_2) || (accumulator_2 != accumulator_2), accumulator_2, highest);
    x[0] = new_accumulator_2;
  }
};

struct Sm3MomentumAxes5Stage4 : StageDefaults {
  static constexpr const char* kId = "sm3_momentum_axes5_4_e76605ee8750";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis3
  static constexpr unsigned kReads = 0b11;  // accumulator_3, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_3
  static constexpr int kSlots = 2;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_3 = x[0];
    const Floats new_accumulator_3 = select((highest < accumulator_3) || (accumulator_3 != accumulator_3), accumulator_3, highest);
    x[0] = new_accumulator_3;
  }
};

struct Sm3MomentumAxes5Stage5 : StageDefaults {
  static constexpr const char* kId = "sm3_momentum_axes5_5_e76605ee8750";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis4
  static constexpr unsigned kReads = 0b11;  // accumulator_4, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_4
  static constexpr int kSlots = 2;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_4 = x[0];
    const Floats new_accumulator_4 = select((highest < accumulator_4) || (accumulator_4 != accumulator_4), accumulator_4, highest);
    x[0] = new_accumulator_4;
  }
};

using Sm3MomentumAxes5Stages = List<
    Sm3MomentumAxes5Stage0,
    Sm3MomentumAxes5Stage1,
    Sm3MomentumAxes5Stage2,
    Sm3MomentumAxes5Stage3,
    Sm3MomentumAxes5Stage4,
    Sm3MomentumAxes5Stage5>;

struct Sm3WithNormsStage0 : StageDefaults {
  static constexpr const char* kId = "sm3_with_norms_0_c4caaedbabd2";
  static constexpr unsigned kReads = 0b111;  // param, grad, accumulator_0
  static constexpr unsigned kWrites = 0b101;  // param, accumulator_0
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 3;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
    float memory;
    float grad_factor;
    float gain;
    float eps;
    float lr;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double beta = tensor.option(4);
    const double memory = select(beta != 0.0, beta, 1.0);
    const double gain = 1.0 - beta;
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
    const double eps = tensor.option(5);
    const double lr = tensor.option(6);
    k.memory = float(memory);
    k.grad_factor = float(grad_factor);
    k.gain = float(gain);
    k.eps = float(eps);
    k.lr = float(lr);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats accumulator_0 = x[2];
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats squares = k.memory * accumulator_0 + k.gain * scaled_grad * scaled_grad;
    const Floats d = scaled_grad / root(squares + k.eps);
    const Floats param = x[0];
    const Floats new_param = param - k.lr * d;
    const Floats new_accumulator_0 = select((squares < accumulator_0) || (accumulator_0 != accumulator_0), accumulator_0, squares);
    const Floats update = new_param - param;
    x[0] = new_param;
    x[2] = new_accumulator_0;
    terms[0] = new_param * new_param;
    terms[1] = update * update;
  }
};

struct Sm3Axes2WithNormsStage0 : StageDefaults {
  static constexpr const char* kId = "sm3_axes2_with_norms_0_749d80a7f961";
  static constexpr Walk kWalk = Walk::kTiles;  // over the elements
  static constexpr unsigned kReads = 0b11;  // param, grad
  static constexpr unsigned kWrites = 0b1;  // param
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 2;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 4;
  static constexpr unsigned kPeaks = 0b1100;
  static constexpr int kLineInputs = 2;
  static constexpr unsigned kRowOperands = 0b101;
  static constexpr bool kIsRare = true;

  struct Coefficients {
    float memory;
    float grad_factor;
    float gain;
    float eps;
    float lr;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double beta = tensor.option(4);
    const double memory = select(beta != 0.0, beta, 1.0);
    const double gain = 1.0 - beta;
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
    const double eps = tensor.option(5);
    const double lr = tensor.option(6);
    k.memory = float(memory);
    k.grad_factor = float(grad_factor);
    k.gain = float(gain);
    k.eps = float(eps);
    k.lr = float(lr);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats* lines, Floats* terms) {
    const Floats shared = lines[0];
    const Floats least = select((shared < lines[1]) || (shared != shared), shared, lines[1]);
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats squares = k.memory * least + k.gain * scaled_grad * scaled_grad;
    const Floats d = scaled_grad / root(squares + k.eps);
    const Floats param = x[0];
    const Floats new_param = param - k.lr * d;
    const Floats update = new_param - param;
    x[0] = new_param;
    terms[0] = new_param * new_param;
    terms[1] = update * update;
    terms[2] = magnitude(squares);
    terms[3] = magnitude(squares);
  }
};

struct Sm3Axes2WithNormsStage1 : StageDefaults {
  static constexpr const char* kId = "sm3_axes2_with_norms_1_749d80a7f961";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis0
  static constexpr unsigned kReads = 0b11;  // accumulator_0, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_0
  static constexpr int kSlots = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_0 = x[0];
    const Floats new_accumulator_0 = select((highest < accumulator_0) || (accumulator_0 != accumulator_0), accumulator_0, highest);
    x[0] = new_accumulator_0;
  }
};

struct Sm3Axes2WithNormsStage2 : StageDefaults {
  static constexpr const char* kId = "sm3_axes2_with_norms_2_749d80a7f961";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis1
  static constexpr unsigned kReads = 0b11;  // accumulator_1, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_1
  static constexpr int kSlots = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_1 = x[0];
    const Floats new_accumulator_1 = select((highest < accumulator_1) || (accumulator_1 != accumulator_1), accumulator_1, highest);
    x[0] = new_accumulator_1;
  }
};

using Sm3Axes2WithNormsStages = List<
    Sm3Axes2WithNormsStage0,
    Sm3Axes2WithNormsStage1,
    Sm3Axes2WithNormsStage2>;

struct Sm3Axes3WithNormsStage0 : StageDefaults {
  static constexpr const char* kId = "sm3_axes3_with_norms_0_e50cdd389820";
  static constexpr Walk kWalk = Walk::kTiles;  // over the elements
  static constexpr unsigned kReads = 0b11;  // param, grad
  static constexpr unsigned kWrites = 0b1;  // param
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 2;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 5;
  static constexpr unsigned kPeaks = 0b11100;
  static constexpr int kLineInputs = 3;
  static constexpr unsigned kRowOperands = 0b1001;
  static constexpr bool kIsRare = true;

  struct Coefficients {
    float memory;
    float grad_factor;
    float gain;
    float eps;
    float lr;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double beta = tensor.option(4);
    const double memory = select(beta != 0.0, beta, 1.0);
    const double gain = 1.0 - beta;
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
    const double eps = tensor.option(5);
    const double lr = tensor.option(6);
    k.memory = float(memory);
    k.grad_factor = float(grad_factor);
    k.gain = float(gain);
    k.eps = float(eps);
    k.lr = float(lr);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats* lines, Floats* terms) {
    const Floats shared = lines[0];
    const Floats shared_2 = select((shared < lines[1]) || (shared != shared), shared, lines[1]);
    const Floats least = select((shared_2 < lines[2]) || (shared_2 != shared_2), shared_2, lines[2]);
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats squares = k.memory * least + k.gain * scaled_grad * scaled_grad;
    const Floats d = scaled_grad / root(squares + k.eps);
    const Floats param = x[0];
    const Floats new_param = param - k.lr * d;
    const Floats update = new_param - param;
    x[0] = new_param;
    terms[0] = new_param * new_param;
    terms[1] = update * update;
    terms[2] = magnitude(squares);
    terms[3] = magnitude(squares);
    terms[4] = magnitude(squares);
  }
};

struct Sm3Axes3WithNormsStage1 : StageDefaults {
  static constexpr const char* kId = "sm3_axes3_with_norms_1_e50cdd389820";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis0
  static constexpr unsigned kReads = 0b11;  // accumulator_0, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_0
  static constexpr int kSlots = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_0 = x[0];
    const Floats new_accumulator_0 = select((highest < accumulator_0) || (accumulator_0 != accumulator_0), accumulator_0, highest);
    x[0] = new_accumulator_0;
  }
};

struct Sm3Axes3WithNormsStage2 : StageDefaults {
  static constexpr const char* kId = "sm3_axes3_with_norms_2_e50cdd389820";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis1
  static constexpr unsigned kReads = 0b11;  // accumulator_1, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_1
  static constexpr int kSlots = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_1 = x[0];
    const Floats new_accumulator_1 = select((highest < accumulator_1) || (accumulator_1 != accumulator_1), accumulator_1, highest);
    x[0] = new_accumulator_1;
  }
};

struct Sm3Axes3WithNormsStage3 : StageDefaults {
  static constexpr const char* kId = "sm3_axes3_with_norms_3_e50cdd389820";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis2
  static constexpr unsigned kReads = 0b11;  // accumulator_2, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_2
  static constexpr int kSlots = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_2 = x[0];
    const Floats new_accumulator_2 = select((highest < accumulator_2) || (accumulator_2 != accumulator_2), accumulator_2, highest);
    x[0] = new_accumulator_2;
  }
};

using Sm3Axes3WithNormsStages = List<
    Sm3Axes3WithNormsStage0,
    Sm3Axes3WithNormsStage1,
    Sm3Axes3WithNormsStage2,
    Sm3Axes3WithNormsStage3>;

struct Sm3Axes4WithNormsStage0 : StageDefaults {
  static constexpr const char* kId = "sm3_axes4_with_norms_0_1add1663227e";
  static constexpr Walk kWalk = Walk::kTiles;  // over the elements
  static constexpr unsigned kReads = 0b11;  // param, grad
  static constexpr unsigned kWrites = 0b1;  // param
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 2;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 6;
  static constexpr unsigned kPeaks = 0b111100;
  static constexpr int kLineInputs = 4;
  static constexpr unsigned kRowOperands = 0b10001;
  static constexpr bool kIsRare = true;

  struct Coefficients {
    float memory;
    float grad_factor;
    float gain;
    float eps;
    float lr;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double beta = tensor.option(4);
    const double memory = select(beta != 0.0, beta, 1.0);
    const double gain = 1.0 - beta;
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
    const double eps = tensor.option(5);
    const double lr = tensor.option(6);
    k.memory = float(memory);
    k.grad_factor = float(grad_factor);
    k.gain = float(gain);
    k.eps = float(eps);
    k.lr = float(lr);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats* lines, Floats* terms) {
    const Floats shared = lines[0];
    const Floats shared_2 = select((shared < lines[1]) || (shared != shared), shared, lines[1]);
    const Floats shared_3 = select((shared_2 < lines[2]) || (shared_2 != shared_2), shared_2, lines[2]);
    const Floats least = select((shared_3 < lines[3]) || (shared_3 != shared_3), shared_3, lines[3]);
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats squares = k.memory * least + k.gain * scaled_grad * scaled_grad;
    const Floats d = scaled_grad / root(squares + k.eps);
    const Floats param = x[0];
    const Floats new_param = param - k.lr * d;
    const Floats update = new_param - param;
    x[0] = new_param;
    terms[0] = new_param * new_param;
    terms[1] = update * update;
    terms[2] = magnitude(squares);
    terms[3] = magnitude(squares);
    terms[4] = magnitude(squares);
    terms[5] = magnitude(squares);
  }
};

struct Sm3Axes4WithNormsStage1 : StageDefaults {
  static constexpr const char* kId = "sm3_axes4_with_norms_1_1add1663227e";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis0
  static constexpr unsigned kReads = 0b11;  // accumulator_0, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_0
  static constexpr int kSlots = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_0 = x[0];
    const Floats new_accumulator_0 = select((highest < accumulator_0) || (accumulator_0 != accumulator_0), accumulator_0, highest);
    x[0] = new_accumulator_0;
  }
};

struct Sm3Axes4WithNormsStage2 : StageDefaults {
  static constexpr const char* kId = "sm3_axes4_with_norms_2_1add1663227e";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis1
  static constexpr unsigned kReads = 0b11;  // accumulator_1, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_1
  static constexpr int kSlots = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_1 = x[0];
    const Floats new_accumulator_1 = select((highest < accumulator_1) || (accumulator_1 != accumulator_1), accumulator_1, highest);
    x[0] = new_accumulator_1;
  }
};

struct Sm3Axes4WithNormsStage3 : StageDefaults {
  static constexpr const char* kId = "sm3_axes4_with_norms_3_1add1663227e";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis2
  static constexpr unsigned kReads = 0b11;  // accumulator_2, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_2
  static constexpr int kSlots = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_2 = x[0];
    const Floats new_accumulator_2 = select((highest < accumulator_2) || (accumulator_2 != accumulator_2), accumulator_2, highest);
    x[0] = new_accumulator_2;
  }
};

struct Sm3Axes4WithNormsStage4 : StageDefaults {
  static constexpr const char* kId = "sm3_axes4_with_norms_4_1add1663227e";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis3
  static constexpr unsigned kReads = 0b11;  // accumulator_3, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_3
  static constexpr int kSlots = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_3 = x[0];
    const Floats new_accumulator_3 = select((highest < accumulator_3) || (accumulator_3 != accumulator_3), accumulator_3, highest);
    x[0] = new_accumulator_3;
  }
};

using Sm3Axes4WithNormsStages = List<
    Sm3Axes4WithNormsStage0,
    Sm3Axes4WithNormsStage1,
    Sm3Axes4WithNormsStage2,
    Sm3Axes4WithNormsStage3,
    Sm3Axes4WithNormsStage4>;

struct Sm3Axes5WithNormsStage0 : StageDefaults {
  static constexpr const char* kId = "sm3_axes5_with_norms_0_f44ee45bfe7a";
  static constexpr Walk kWalk = Walk::kTiles;  // over the elements
  static constexpr unsigned kReads = 0b11;  // param, grad
  static constexpr unsigned kWrites = 0b1;  // param
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 2;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 7;
  static constexpr unsigned kPeaks = 0b1111100;
  static constexpr int kLineInputs = 5;
  static constexpr unsigned kRowOperands = 0b100001;
  static constexpr bool kIsRare = true;

  struct Coefficients {
    float memory;
    float grad_factor;
    float gain;
    float eps;
    float lr;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double beta = tensor.option(4);
    const double memory = select(beta != 0.0, beta, 1.0);
    const double gain = 1.0 - beta;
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
    const double eps = tensor.option(5);
    const double lr = tensor.option(6);
    k.memory = float(memory);
    k.grad_factor = float(grad_factor);
    k.gain = float(gain);
    k.eps = float(eps);
    k.lr = float(lr);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats* lines, Floats* terms) {
    const Floats shared = lines[0];
    const Floats shared_2 = select((shared < lines[1]) || (shared != shared), shared, lines[1]);
    const Floats shared_3 = select((shared_2 < lines[2]) || (shared_2 != shared_2), shared_2, lines[2]);
    const Floats shared_4 = select((shared_3 < lines[3]) || (shared_3 != shared_3), shared_3, lines[3]);
    const Floats least = select((shared_4 < lines[4]) || (shared_4 != shared_4), shared_4, lines[4]);
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats squares = k.memory * least + k.gain * scaled_grad * scaled_grad;
    const Floats d = scaled_grad / root(squares + k.eps);
    const Floats param = x[0];
    const Floats new_param = param - k.lr * d;
    const Floats update = new_param - param;
    x[0] = new_param;
    terms[0] = new_param * new_param;
    terms[1] = update * update;
    terms[2] = magnitude(squares);
    terms[3] = magnitude(squares);
    terms[4] = magnitude(squares);
    terms[5] = magnitude(squares);
    terms[6] = magnitude(squares);
  }
};

struct Sm3Axes5WithNormsStage1 : StageDefaults {
  static constexpr const char* kId = "sm3_axes5_with_norms_1_f44ee45bfe7a";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis0
  static constexpr unsigned kReads = 0b11;  // accumulator_0, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_0
  static constexpr int kSlots = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_0 = x[0];
    const Floats new_accumulator_0 = select((highest < accumulator_0) || (accumulator_0 != accumulator_0), accumulator_0, highest);
    x[0] = new_accumulator_0;
  }
};

struct Sm3Axes5WithNormsStage2 : StageDefaults {
  static constexpr const char* kId = "sm3_axes5_with_norms_2_f44ee45bfe7a";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis1
  static constexpr unsigned kReads = 0b11;  // accumulator_1, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_1
  static constexpr int kSlots = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_1 = x[0];
    const Floats new_accumulator_1 = select((highest < accumulator_1) || (accumulator_1 != accumulator_1), accumulator_1, highest);
    x[0] = new_accumulator_1;
  }
};

struct Sm3Axes5WithNormsStage3 : StageDefaults {
  static constexpr const char* kId = "sm3_axes5_with_norms_3_f44ee45bfe7a";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis2
  static constexpr unsigned kReads = 0b11;  // accumulator_2, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_2
  static constexpr int kSlots = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_2 = x[0];
    const Floats new_accumulator_2 = select((highest < accumulator_2) || (accumulator_2 != accumulator_2), accumulator_2, highest);
    x[0] = new_accumulator_2;
  }
};

struct Sm3Axes5WithNormsStage4 : StageDefaults {
  static constexpr const char* kId = "sm3_axes5_with_norms_4_f44ee45bfe7a";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis3
  static constexpr unsigned kReads = 0b11;  // accumulator_3, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_3
  static constexpr int kSlots = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_3 = x[0];
    const Floats new_accumulator_3 = select((highest < accumulator_3) || (accumulator_3 != accumulator_3), accumulator_3, highest);
    x[0] = new_accumulator_3;
  }
};

struct Sm3Axes5WithNormsStage5 : StageDefaults {
  static constexpr const char* kId = "sm3_axes5_with_norms_5_f44ee45bfe7a";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis4
  static constexpr unsigned kReads = 0b11;  // accumulator_4, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_4
  static constexpr int kSlots = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_4 = x[0];
    const Floats new_accumulator_4 = select((highest < accumulator_4) || (accumulator_4 != accumulator_4), accumulator_4, highest);
    x[0] = new_accumulator_4;
  }
};

using Sm3Axes5WithNormsStages = List<
    Sm3Axes5WithNormsStage0,
    Sm3Axes5WithNormsStage1,
    Sm3Axes5WithNormsStage2,
    Sm3Axes5WithNormsStage3,
    Sm3Axes5WithNormsStage4,
    Sm3Axes5WithNormsStage5>;

struct Sm3MomentumWithNormsStage0 : StageDefaults {
  static constexpr const char* kId = "sm3_momentum_with_norms_0_8fc37404351f";
  static constexpr unsigned kReads = 0b1111;  // param, grad, momentum_buffer, accumulator_0
  static constexpr unsigned kWrites = 0b1101;  // param, momentum_buffer, accumulator_0
  static constexpr unsigned kHoldsSigned = 0b100;  // momentum_buffer
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 4;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
    float memory;
    float grad_factor;
    float gain;
    float eps;
    float momentum;
    float gain_2;
    float lr;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double beta = tensor.option(4);
    const double memory = select(beta != 0.0, beta, 1.0);
    const double gain = 1.0 - beta;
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
    const double eps = tensor.option(5);
    const double momentum = tensor.option(6);
    const double gain_2 = 1.0 - momentum;
    const double lr = tensor.option(7);
    k.memory = float(memory);
    k.grad_factor = float(grad_factor);
    k.gain = float(gain);
    k.eps = float(eps);
    k.momentum = float(momentum);
    k.gain_2 = float(gain_2);
    k.lr = float(lr);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats accumulator_0 = x[3];
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats squares = k.memory * accumulator_0 + k.gain * scaled_grad * scaled_grad;
    const Floats d = scaled_grad / root(squares + k.eps);
    const Floats momentum_buffer = x[2];
    const Floats new_momentum_buffer = k.momentum * momentum_buffer + k.gain_2 * d;
    const Floats param = x[0];
    const Floats new_param = param - k.lr * new_momentum_buffer;
    const Floats new_accumulator_0 = select((squares < accumulator_0) || (accumulator_0 != accumulator_0), accumulator_0, squares);
    const Floats update = new_param - param;
    x[0] = new_param;
    x[2] = new_momentum_buffer;
    x[3] = new_accumulator_0;
    terms[0] = new_param * new_param;
    terms[1] = update * update;
  }
};

struct Sm3MomentumAxes2WithNormsStage0 : StageDefaults {
  static constexpr const char* kId = "sm3_momentum_axes2_with_norms_0_2d31a8cc6de2";
  static constexpr Walk kWalk = Walk::kTiles;  // over the elements
  static constexpr unsigned kReads = 0b111;  // param, grad, momentum_buffer
  static constexpr unsigned kWrites = 0b101;  // param, momentum_buffer
  static constexpr unsigned kHoldsSigned = 0b100;  // momentum_buffer
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 3;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 4;
  static constexpr unsigned kPeaks = 0b1100;
  static constexpr int kLineInputs = 2;
  static constexpr unsigned kRowOperands = 0b101;
  static constexpr bool kIsRare = true;

  struct Coefficients {
    float memory;
    float grad_factor;
    float gain;
    float eps;
    float momentum;
    float gain_2;
    float lr;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double beta = tensor.option(4);
    const double memory = select(beta != 0.0, beta, 1.0);
    const double gain = 1.0 - beta;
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
    const double eps = tensor.option(5);
    const double momentum = tensor.option(6);
    const double gain_2 = 1.0 - momentum;
    const double lr = tensor.option(7);
    k.memory = float(memory);
    k.grad_factor = float(grad_factor);
    k.gain = float(gain);
    k.eps = float(eps);
    k.momentum = float(momentum);
    k.gain_2 = float(gain_2);
    k.lr = float(lr);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats* lines, Floats* terms) {
    const Floats shared = lines[0];
    const Floats least = select((shared < lines[1]) || (shared != shared), shared, lines[1]);
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats squares = k.memory * least + k.gain * scaled_grad * scaled_grad;
    const Floats d = scaled_grad / root(squares + k.eps);
    const Floats momentum_buffer = x[2];
    const Floats new_momentum_buffer = k.momentum * momentum_buffer + k.gain_2 * d;
    const Floats param = x[0];
    const Floats new_param = param - k.lr * new_momentum_buffer;
    const Floats update = new_param - param;
    x[0] = new_param;
    x[2] = new_momentum_buffer;
    terms[0] = new_param * new_param;
    terms[1] = update * update;
    terms[2] = magnitude(squares);
    terms[3] = magnitude(squares);
  }
};

struct Sm3MomentumAxes2WithNormsStage1 : StageDefaults {
  static constexpr const char* kId = "sm3_momentum_axes2_with_norms_1_2d31a8cc6de2";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis0
  static constexpr unsigned kReads = 0b11;  // accumulator_0, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_0
  static constexpr int kSlots = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_0 = x[0];
    const Floats new_accumulator_0 = select((highest < accumulator_0) || (accumulator_0 != accumulator_0), accumulator_0, highest);
    x[0] = new_accumulator_0;
  }
};

struct Sm3MomentumAxes2WithNormsStage2 : StageDefaults {
  static constexpr const char* kId = "sm3_momentum_axes2_with_norms_2_2d31a8cc6de2";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis1
  static constexpr unsigned kReads = 0b11;  // accumulator_1, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_1
  static constexpr int kSlots = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_1 = x[0];
    const Floats new_accumulator_1 = select((highest < accumulator_1) || (accumulator_1 != accumulator_1), accumulator_1, highest);
    x[0] = new_accumulator_1;
  }
};

using Sm3MomentumAxes2WithNormsStages = List<
    Sm3MomentumAxes2WithNormsStage0,
    Sm3MomentumAxes2WithNormsStage1,
    Sm3MomentumAxes2WithNormsStage2>;

struct Sm3MomentumAxes3WithNormsStage0 : StageDefaults {
  static constexpr const char* kId = "sm3_momentum_axes3_with_norms_0_a9259c2dc038";
  static constexpr Walk kWalk = Walk::kTiles;  // over the elements
  static constexpr unsigned kReads = 0b111;  // param, grad, momentum_buffer
  static constexpr unsigned kWrites = 0b101;  // param, momentum_buffer
  static constexpr unsigned kHoldsSigned = 0b100;  // momentum_buffer
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 3;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 5;
  static constexpr unsigned kPeaks = 0b11100;
  static constexpr int kLineInputs = 3;
  static constexpr unsigned kRowOperands = 0b1001;
  static constexpr bool kIsRare = true;

  struct Coefficients {
    float memory;
    float grad_factor;
    float gain;
    float eps;
    float momentum;
    float gain_2;
    float lr;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double beta = tensor.option(4);
    const double memory = select(beta != 0.0, beta, 1.0);
    const double gain = 1.0 - beta;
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
    const double eps = tensor.option(5);
    const double momentum = tensor.option(6);
    const double gain_2 = 1.0 - momentum;
    const double lr = tensor.option(7);
    k.memory = float(memory);
    k.grad_factor = float(grad_factor);
    k.gain = float(gain);
    k.eps = float(eps);
    k.momentum = float(momentum);
    k.gain_2 = float(gain_2);
    k.lr = float(lr);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats* lines, Floats* terms) {
    const Floats shared = lines[0];
    const Floats shared_2 = select((shared < lines[1]) || (shared != shared), shared, lines[1]);
    const Floats least = select((shared_2 < lines[2]) || (shared_2 != shared_2), shared_2, lines[2]);
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats squares = k.memory * least + k.gain * scaled_grad * scaled_grad;
    const Floats d = scaled_grad / root(squares + k.eps);
    const Floats momentum_buffer = x[2];
    const Floats new_momentum_buffer = k.momentum * momentum_buffer + k.gain_2 * d;
    const Floats param = x[0];
    const Floats new_param = param - k.lr * new_momentum_buffer;
    const Floats update = new_param - param;
    x[0] = new_param;
    x[2] = new_momentum_buffer;
    terms[0] = new_param * new_param;
    terms[1] = update * update;
    terms[2] = magnitude(squares);
    terms[3] = magnitude(squares);
    terms[4] = magnitude(squares);
  }
};

struct Sm3MomentumAxes3WithNormsStage1 : StageDefaults {
  static constexpr const char* kId = "sm3_momentum_axes3_with_norms_1_a9259c2dc038";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis0
  static constexpr unsigned kReads = 0b11;  // accumulator_0, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_0
  static constexpr int kSlots = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_0 = x[0];
    const Floats new_accumulator_0 = select((highest < accumulator_0) || (accumulator_0 != accumulator_0), accumulator_0, highest);
    x[0] = new_accumulator_0;
  }
};

struct Sm3MomentumAxes3WithNormsStage2 : StageDefaults {
  static constexpr const char* kId = "sm3_momentum_axes3_with_norms_2_a9259c2dc038";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis1
  static constexpr unsigned kReads = 0b11;  // accumulator_1, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_1
  static constexpr int kSlots = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_1 = x[0];
    const Floats new_accumulator_1 = select((highest < accumulator_1) || (accumulator_1 != accumulator_1), accumulator_1, highest);
    x[0] = new_accumulator_1;
  }
};

struct Sm3MomentumAxes3WithNormsStage3 : StageDefaults {
  static constexpr const char* kId = "sm3_momentum_axes3_with_norms_3_a9259c2dc038";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis2
  static constexpr unsigned kReads = 0b11;  // accumulator_2, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_2
  static constexpr int kSlots = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_2 = x[0];
    const Floats new_accumulator_2 = select((highest < accumulator_2) || (accumulator_2 != accumulator_2), accumulator_2, highest);
    x[0] = new_accumulator_2;
  }
};

using Sm3MomentumAxes3WithNormsStages = List<
    Sm3MomentumAxes3WithNormsStage0,
    Sm3MomentumAxes3WithNormsStage1,
    Sm3MomentumAxes3WithNormsStage2,
    Sm3MomentumAxes3WithNormsStage3>;

struct Sm3MomentumAxes4WithNormsStage0 : StageDefaults {
  static constexpr const char* kId = "sm3_momentum_axes4_with_norms_0_7f79a49fadcc";
  static constexpr Walk kWalk = Walk::kTiles;  // over the elements
  static constexpr unsigned kReads = 0b111;  // param, grad, momentum_buffer
  static constexpr unsigned kWrites = 0b101;  // param, momentum_buffer
  static constexpr unsigned kHoldsSigned = 0b100;  // momentum_buffer
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 3;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 6;
  static constexpr unsigned kPeaks = 0b111100;
  static constexpr int kLineInputs = 4;
  static constexpr unsigned kRowOperands = 0b10001;
  static constexpr bool kIsRare = true;

  struct Coefficients {
    float memory;
    float grad_factor;
    float gain;
    float eps;
    float momentum;
    float gain_2;
    float lr;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double beta = tensor.option(4);
    const double memory = select(beta != 0.0, beta, 1.0);
    const double gain = 1.0 - beta;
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
    const double eps = tensor.option(5);
    const double momentum = tensor.option(6);
    const double gain_2 = 1.0 - momentum;
    const double lr = tensor.option(7);
    k.memory = float(memory);
    k.grad_factor = float(grad_factor);
    k.gain = float(gain);
    k.eps = float(eps);
    k.momentum = float(momentum);
    k.gain_2 = float(gain_2);
    k.lr = float(lr);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats* lines, Floats* terms) {
    const Floats shared = lines[0];
    const Floats shared_2 = select((shared < lines[1]) || (shared != shared), shared, lines[1]);
    const Floats shared_3 = select((shared_2 < lines[2]) || (shared_2 != shared_2), shared_2, lines[2]);
    const Floats least = select((shared_3 < lines[3]) || (shared_3 != shared_3), shared_3, lines[3]);
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats squares = k.memory * least + k.gain * scaled_grad * scaled_grad;
    const Floats d = scaled_grad / root(squares + k.eps);
    const Floats momentum_buffer = x[2];
    const Floats new_momentum_buffer = k.momentum * momentum_buffer + k.gain_2 * d;
    const Floats param = x[0];
    const Floats new_param = param - k.lr * new_momentum_buffer;
    const Floats update = new_param - param;
    x[0] = new_param;
    x[2] = new_momentum_buffer;
    terms[0] = new_param * new_param;
    terms[1] = update * update;
    terms[2] = magnitude(squares);
    terms[3] = magnitude(squares);
    terms[4] = magnitude(squares);
    terms[5] = magnitude(squares);
  }
};

struct Sm3MomentumAxes4WithNormsStage1 : StageDefaults {
  static constexpr const char* kId = "sm3_momentum_axes4_with_norms_1_7f79a49fadcc";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis0
  static constexpr unsigned kReads = 0b11;  // accumulator_0, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_0
  static constexpr int kSlots = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_0 = x[0];
    const Floats new_accumulator_0 = select((highest < accumulator_0) || (accumulator_0 != accumulator_0), accumulator_0, highest);
    x[0] = new_accumulator_0;
  }
};

struct Sm3MomentumAxes4WithNormsStage2 : StageDefaults {
  static constexpr const char* kId = "sm3_momentum_axes4_with_norms_2_7f79a49fadcc";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis1
  static constexpr unsigned kReads = 0b11;  // accumulator_1, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_1
  static constexpr int kSlots = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_1 = x[0];
    const Floats new_accumulator_1 = select((highest < accumulator_1) || (accumulator_1 != accumulator_1), accumulator_1, highest);
    x[0] = new_accumulator_1;
  }
};

struct Sm3MomentumAxes4WithNormsStage3 : StageDefaults {
  static constexpr const char* kId = "sm3_momentum_axes4_with_norms_3_7f79a49fadcc";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis2
  static constexpr unsigned kReads = 0b11;  // accumulator_2, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_2
  static constexpr int kSlots = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_2 = x[0];
    const Floats new_accumulator_2 = select((highest < accumulator_2) || (accumulator_2 != accumulator_2), accumulator_2, highest);
    x[0] = new_accumulator_2;
  }
};

struct Sm3MomentumAxes4WithNormsStage4 : StageDefaults {
  static constexpr const char* kId = "sm3_momentum_axes4_with_norms_4_7f79a49fadcc";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis3
  static constexpr unsigned kReads = 0b11;  // accumulator_3, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_3
  static constexpr int kSlots = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_3 = x[0];
    const Floats new_accumulator_3 = select((highest < accumulator_3) || (accumulator_3 != accumulator_3), accumulator_3, highest);
    x[0] = new_accumulator_3;
  }
};

using Sm3MomentumAxes4WithNormsStages = List<
    Sm3MomentumAxes4WithNormsStage0,
    Sm3MomentumAxes4WithNormsStage1,
    Sm3MomentumAxes4WithNormsStage2,
    Sm3MomentumAxes4WithNormsStage3,
    Sm3MomentumAxes4WithNormsStage4>;

struct Sm3MomentumAxes5WithNormsStage0 : StageDefaults {
  static constexpr const char* kId = "sm3_momentum_axes5_with_norms_0_445b65bbf858";
  static constexpr Walk kWalk = Walk::kTiles;  // over the elements
  static constexpr unsigned kReads = 0b111;  // param, grad, momentum_buffer
  static constexpr unsigned kWrites = 0b101;  // param, momentum_buffer
  static constexpr unsigned kHoldsSigned = 0b100;  // momentum_buffer
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 3;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 7;
  static constexpr unsigned kPeaks = 0b1111100;
  static constexpr int kLineInputs = 5;
  static constexpr unsigned kRowOperands = 0b100001;
  static constexpr bool kIsRare = true;

  struct Coefficients {
    float memory;
    float grad_factor;
    float gain;
    float eps;
    float momentum;
    float gain_2;
    float lr;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double beta = tensor.option(4);
    const double memory = select(beta != 0.0, beta, 1.0);
    const double gain = 1.0 - beta;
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
    const double eps = tensor.option(5);
    const double momentum = tensor.option(6);
    const double gain_2 = 1.0 - momentum;
    const double lr = tensor.option(7);
    k.memory = float(memory);
    k.grad_factor = float(grad_factor);
    k.gain = float(gain);
    k.eps = float(eps);
    k.momentum = float(momentum);
    k.gain_2 = float(gain_2);
    k.lr = float(lr);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats* lines, Floats* terms) {
    const Floats shared = lines[0];
    const Floats shared_2 = select((shared < lines[1]) || (shared != shared), shared, lines[1]);
    const Floats shared_3 = select((shared_2 < lines[2]) || (shared_2 != shared_2), shared_2, lines[2]);
    const Floats shared_4 = select((shared_3 < lines[3]) || (shared_3 != shared_3), shared_3, lines[3]);
    const Floats least = select((shared_4 < lines[4]) || (shared_4 != shared_4), shared_4, lines[4]);
    const Floats grad = x[1];
    const Floats scaled_grad = grad * k.grad_factor;
    const Floats squares = k.memory * least + k.gain * scaled_grad * scaled_grad;
    const Floats d = scaled_grad / root(squares + k.eps);
    const Floats momentum_buffer = x[2];
    const Floats new_momentum_buffer = k.momentum * momentum_buffer + k.gain_2 * d;
    const Floats param = x[0];
    const Floats new_param = param - k.lr * new_momentum_buffer;
    const Floats update = new_param - param;
    x[0] = new_param;
    x[2] = new_momentum_buffer;
    terms[0] = new_param * new_param;
    terms[1] = update * update;
    terms[2] = magnitude(squares);
    terms[3] = magnitude(squares);
    terms[4] = magnitude(squares);
    terms[5] = magnitude(squares);
    terms[6] = magnitude(squares);
  }
};

struct Sm3MomentumAxes5WithNormsStage1 : StageDefaults {
  static constexpr const char* kId = "sm3_momentum_axes5_with_norms_1_445b65bbf858";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis0
  static constexpr unsigned kReads = 0b11;  // accumulator_0, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_0
  static constexpr int kSlots = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_0 = x[0];
    const Floats new_accumulator_0 = select((highest < accumulator_0) || (accumulator_0 != accumulator_0), accumulator_0, highest);
    x[0] = new_accumulator_0;
  }
};

struct Sm3MomentumAxes5WithNormsStage2 : StageDefaults {
  static constexpr const char* kId = "sm3_momentum_axes5_with_norms_2_445b65bbf858";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis1
  static constexpr unsigned kReads = 0b11;  // accumulator_1, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_1
  static constexpr int kSlots = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_1 = x[0];
    const Floats new_accumulator_1 = select((highest < accumulator_1) || (accumulator_1 != accumulator_1), accumulator_1, highest);
    x[0] = new_accumulator_1;
  }
};

struct Sm3MomentumAxes5WithNormsStage3 : StageDefaults {
  static constexpr const char* kId = "sm3_momentum_axes5_with_norms_3_445b65bbf858";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis2
  static constexpr unsigned kReads = 0b11;  // accumulator_2, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_2
  static constexpr int kSlots = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_2 = x[0];
    const Floats new_accumulator_2 = select((highest < accumulator_2) || (accumulator_2 != accumulator_2), accumulator_2, highest);
    x[0] = new_accumulator_2;
  }
};

struct Sm3MomentumAxes5WithNormsStage4 : StageDefaults {
  static constexpr const char* kId = "sm3_momentum_axes5_with_norms_4_445b65bbf858";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis3
  static constexpr unsigned kReads = 0b11;  // accumulator_3, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_3
  static constexpr int kSlots = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_3 = x[0];
    const Floats new_accumulator_3 = select((highest < accumulator_3) || (accumulator_3 != accumulator_3), accumulator_3, highest);
    x[0] = new_accumulator_3;
  }
};

struct Sm3MomentumAxes5WithNormsStage5 : StageDefaults {
  static constexpr const char* kId = "sm3_momentum_axes5_with_norms_5_445b65bbf858";
  static constexpr Walk kWalk = Walk::kLines;  // over the axis4
  static constexpr unsigned kReads = 0b11;  // accumulator_4, scratch
  static constexpr unsigned kWrites = 0b1;  // accumulator_4
  static constexpr int kSlots = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void prologue(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients&, Floats* x, const Floats*, Floats*) {
    const Floats highest = x[1];
    const Floats accumulator_4 = x[0];
    const Floats new_accumulator_4 = select((highest < accumulator_4) || (accumulator_4 != accumulator_4), accumulator_4, highest);
    x[0] = new_accumulator_4;
  }
};

using Sm3MomentumAxes5WithNormsStages = List<
    Sm3MomentumAxes5WithNormsStage0,
    Sm3MomentumAxes5WithNormsStage1,
    Sm3MomentumAxes5WithNormsStage2,
    Sm3MomentumAxes5WithNormsStage3,
    Sm3MomentumAxes5WithNormsStage4,
    Sm3MomentumAxes5WithNormsStage5>;

}  // namespace fusedopt
