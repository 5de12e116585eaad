// Generated from fusedopt.optim.dummy.DummyRule by `make generate`. Do not edit.
#pragma once

#include "core/stage.h"

namespace fusedopt {

struct DummyStage0 : StageDefaults {
  static constexpr const char* kId = "dummy_0_745499aaf9b6";
  static constexpr unsigned kReads = 0b1;  // param
  static constexpr unsigned kWrites = 0b1;  // param
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 4;

  struct Coefficients {
    float factor;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double lr = tensor.option(4);
    const double weight_decay = tensor.option(5);
    k.factor = float(1.0 - lr * weight_decay);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats param = x[0];
    const Floats new_param = param * k.factor;
    x[0] = new_param;
  }
};

struct DummyWithNormsStage0 : StageDefaults {
  static constexpr const char* kId = "dummy_with_norms_0_ce6538594426";
  static constexpr unsigned kReads = 0b1;  // param
  static constexpr unsigned kWrites = 0b1;  // param
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 4;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 2;
  static constexpr bool kIsRare = true;

  struct Coefficients {
    float factor;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double lr = tensor.option(4);
    const double weight_decay = tensor.option(5);
    k.factor = float(1.0 - lr * weight_decay);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats param = x[0];
    const Floats new_param = param * k.factor;
    const Floats update = new_param - param;
    x[0] = new_param;
    terms[0] = new_param * new_param;
    terms[1] = update * update;
  }
};

}  // namespace fusedopt
