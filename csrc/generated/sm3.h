// Generated from fusedopt.optim.sm3.Sm3Rule by `make generate`. Do not edit.
#pragma once

#include "core/stage.h"

namespace fusedopt {

struct Sm3Stage0 : StageDefaults {
  static constexpr const char* kId = "sm3_0_8c35a090ae75";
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
    const double beta = tensor.option(3);
    const double memory = select(beta != 0.0, beta, 1.0);
    const double gain = 1.0 - beta;
    const double max_grad_norm = tensor.option(1);
    const double grad_norm = tensor.grad_norm();
    const double padded_norm = grad_norm + 1e-06;
    const double clip = select(max_grad_norm != 0.0, select(padded_norm <= max_grad_norm, 1.0, max_grad_norm / padded_norm), 1.0);
    const double maximize = tensor.option(2);
    const double grad_scale = tensor.option(0);
    const double grad_factor = select(maximize != 0.0, clip * -1.0, clip) / grad_scale;
    const double eps = tensor.option(4);
    const double lr = tensor.option(5);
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
  static constexpr const char* kId = "sm3_axes2_0_05afd466bfd2";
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
    const double beta = tensor.option(3);
    const double memory = select(beta != 0.0, beta, 1.0);
    const double gain = 1.0 - beta;
    const double max_grad_norm = tensor.option(1);
    const double grad_norm = tensor.grad_norm();
    const double padded_norm = grad_norm + 1e-06;
    const double clip = select(max_grad_norm != 0.0, select(padded_norm <= max_grad_norm, 1.0, max_grad_norm / padded_norm), 1.0);
    const double maximize = tensor.option(2);
    const double grad_scale = tensor.option(0);
    const double grad_factor = select(maximize != 0.0, clip * -1.0, clip) / grad_scale;
    const double eps = tensor.option(4);
    const double lr = tensor.option(5);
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
  static constexpr const char* kId = "sm3_axes2_1_05afd466bfd2";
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
  static constexpr const char* kId = "sm3_axes2_2_05afd466bfd2";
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
  static constexpr const char* kId = "sm3_axes3_0_7d90a5971113";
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
    const double beta = tensor.option(3);
    const double memory = select(beta != 0.0, beta, 1.0);
    const double gain = 1.0 - beta;
    const double max_grad_norm = tensor.option(1);
    const double grad_norm = tensor.grad_norm();
    const double padded_norm = grad_norm + 1e-06;
    const double clip = select(max_grad_norm != 0.0, select(padded_norm <= max_grad_norm, 1.0, max_grad_norm / padded_norm), 1.0);
    const double maximize = tensor.option(2);
    const double grad_scale = tensor.option(0);
    const double grad_factor = select(maximize != 0.0, clip * -1.0, clip) / grad_scale;
    const double eps = tensor.option(4);
    const double lr = tensor.option(5);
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
  static constexpr const char* kId = "sm3_axes3_1_7d90a5971113";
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
  static constexpr const char* kId = "sm3_axes3_2_7d90a5971113";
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
  static constexpr const char* kId = "sm3_axes3_3_7d90a5971113";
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
  static constexpr const char* kId = "sm3_axes4_0_150405e65e03";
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
    const double beta = tensor.option(3);
    const double memory = select(beta != 0.0, beta, 1.0);
    const double gain = 1.0 - beta;
    const double max_grad_norm = tensor.option(1);
    const double grad_norm = tensor.grad_norm();
    const double padded_norm = grad_norm + 1e-06;
    const double clip = select(max_grad_norm != 0.0, select(padded_norm <= max_grad_norm, 1.0, max_grad_norm / padded_norm), 1.0);
    const double maximize = tensor.option(2);
    const double grad_scale = tensor.option(0);
    const double grad_factor = select(maximize != 0.0, clip * -1.0, clip) / grad_scale;
    const double eps = tensor.option(4);
    const double lr = tensor.option(5);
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
  static constexpr const char* kId = "sm3_axes4_1_150405e65e03";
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
  static constexpr const char* kId = "sm3_axes4_2_150405e65e03";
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
  static constexpr const char* kId = "sm3_axes4_3_150405e65e03";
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
  static constexpr const char* kId = "sm3_axes4_4_150405e65e03";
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
  static constexpr const char* kId = "sm3_axes5_0_16a9e1ad4ff0";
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
    const double beta = tensor.option(3);
    const double memory = select(beta != 0.0, beta, 1.0);
    const double gain = 1.0 - beta;
    const double max_grad_norm = tensor.option(1);
    const double grad_norm = tensor.grad_norm();
    const double padded_norm = grad_norm + 1e-06;
    const double clip = select(max_grad_norm != 0.0, select(padded_norm <= max_grad_norm, 1.0, max_grad_norm / padded_norm), 1.0);
    const double maximize = tensor.option(2);
    const double grad_scale = tensor.option(0);
    const double grad_factor = select(maximize != 0.0, clip * -1.0, clip) / grad_scale;
    const double eps = tensor.option(4);
    const double lr = tensor.option(5);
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
  static constexpr const char* kId = "sm3_axes5_1_16a9e1ad4ff0";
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
  static constexpr const char* kId = "sm3_axes5_2_16a9e1ad4ff0";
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
  static constexpr const char* kId = "sm3_axes5_3_16a9e1ad4ff0";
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
  static constexpr const char* kId = "sm3_axes5_4_16a9e1ad4ff0";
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
  static constexpr const char* kId = "sm3_axes5_5_16a9e1ad4ff0";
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
  static constexpr const char* kId = "sm3_momentum_0_6cc3b7c47189";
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
    const double beta = tensor.option(3);
    const double memory = select(beta != 0.0, beta, 1.0);
    const double gain = 1.0 - beta;
    const double max_grad_norm = tensor.option(1);
    const double grad_norm = tensor.grad_norm();
    const double padded_norm = grad_norm + 1e-06;
    const double clip = select(max_grad_norm != 0.0, select(padded_norm <= max_grad_norm, 1.0, max_grad_norm / padded_norm), 1.0);
    const double maximize = tensor.option(2);
    const double grad_scale = tensor.option(0);
    const double grad_factor = select(maximize != 0.0, clip * -1.0, clip) / grad_scale;
    const double eps = tensor.option(4);
    const double momentum = tensor.option(5);
    const double gain_2 = 1.0 - momentum;
    const double lr = tensor.option(6);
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
  static constexpr const char* kId = "sm3_momentum_axes2_0_94a5a480f674";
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
    const double beta = tensor.option(3);
    const double memory = select(beta != 0.0, beta, 1.0);
    const double gain = 1.0 - beta;
    const double max_grad_norm = tensor.option(1);
    const double grad_norm = tensor.grad_norm();
    const double padded_norm = grad_norm + 1e-06;
    const double clip = select(max_grad_norm != 0.0, select(padded_norm <= max_grad_norm, 1.0, max_grad_norm / padded_norm), 1.0);
    const double maximize = tensor.option(2);
    const double grad_scale = tensor.option(0);
    const double grad_factor = select(maximize != 0.0, clip * -1.0, clip) / grad_scale;
    const double eps = tensor.option(4);
    const double momentum = tensor.option(5);
    const double gain_2 = 1.0 - momentum;
    const double lr = tensor.option(6);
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
  static constexpr const char* kId = "sm3_momentum_axes2_1_94a5a480f674";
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
  static constexpr const char* kId = "sm3_momentum_axes2_2_94a5a480f674";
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
  static constexpr const char* kId = "sm3_momentum_axes3_0_d6000c3cc686";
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
    const double beta = tensor.option(3);
    const double memory = select(beta != 0.0, beta, 1.0);
    const double gain = 1.0 - beta;
    const double max_grad_norm = tensor.option(1);
    const double grad_norm = tensor.grad_norm();
    const double padded_norm = grad_norm + 1e-06;
    const double clip = select(max_grad_norm != 0.0, select(padded_norm <= max_grad_norm, 1.0, max_grad_norm / padded_norm), 1.0);
    const double maximize = tensor.option(2);
    const double grad_scale = tensor.option(0);
    const double grad_factor = select(maximize != 0.0, clip * -1.0, clip) / grad_scale;
    const double eps = tensor.option(4);
    const double momentum = tensor.option(5);
    const double gain_2 = 1.0 - momentum;
    const double lr = tensor.option(6);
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
  static constexpr const char* kId = "sm3_momentum_axes3_1_d6000c3cc686";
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
  static constexpr const char* kId = "sm3_momentum_axes3_2_d6000c3cc686";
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
  static constexpr const char* kId = "sm3_momentum_axes3_3_d6000c3cc686";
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
  static constexpr const char* kId = "sm3_momentum_axes4_0_6d3d20c763a0";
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
    const double beta = tensor.option(3);
    const double memory = select(beta != 0.0, beta, 1.0);
    const double gain = 1.0 - beta;
    const double max_grad_norm = tensor.option(1);
    const double grad_norm = tensor.grad_norm();
    const double padded_norm = grad_norm + 1e-06;
    const double clip = select(max_grad_norm != 0.0, select(padded_norm <= max_grad_norm, 1.0, max_grad_norm / padded_norm), 1.0);
    const double maximize = tensor.option(2);
    const double grad_scale = tensor.option(0);
    const double grad_factor = select(maximize != 0.0, clip * -1.0, clip) / grad_scale;
    const double eps = tensor.option(4);
    const double momentum = tensor.option(5);
    const double gain_2 = 1.0 - momentum;
    const double lr = tensor.option(6);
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
  static constexpr const char* kId = "sm3_momentum_axes4_1_6d3d20c763a0";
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
  static constexpr const char* kId = "sm3_momentum_axes4_2_6d3d20c763a0";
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
  static constexpr const char* kId = "sm3_momentum_axes4_3_6d3d20c763a0";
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
  static constexpr const char* kId = "sm3_momentum_axes4_4_6d3d20c763a0";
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
  static constexpr const char* kId = "sm3_momentum_axes5_0_ef0bd0a479a6";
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
    const double beta = tensor.option(3);
    const double memory = select(beta != 0.0, beta, 1.0);
    const double gain = 1.0 - beta;
    const double max_grad_norm = tensor.option(1);
    const double grad_norm = tensor.grad_norm();
    const double padded_norm = grad_norm + 1e-06;
    const double clip = select(max_grad_norm != 0.0, select(padded_norm <= max_grad_norm, 1.0, max_grad_norm / padded_norm), 1.0);
    const double maximize = tensor.option(2);
    const double grad_scale = tensor.option(0);
    const double grad_factor = select(maximize != 0.0, clip * -1.0, clip) / grad_scale;
    const double eps = tensor.option(4);
    const double momentum = tensor.option(5);
    const double gain_2 = 1.0 - momentum;
    const double lr = tensor.option(6);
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
  static constexpr const char* kId = "sm3_momentum_axes5_1_ef0bd0a479a6";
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
  static constexpr const char* kId = "sm3_momentum_axes5_2_ef0bd0a479a6";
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
  static constexpr const char* kId = "sm3_momentum_axes5_3_ef0bd0a479a6";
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
  static constexpr const char* kId = "sm3_momentum_axes5_4_ef0bd0a479a6";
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
  static constexpr const char* kId = "sm3_momentum_axes5_5_ef0bd0a479a6";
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

}  // namespace fusedopt
