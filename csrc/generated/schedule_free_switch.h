// Generated from fusedopt.optim.schedule_free.ScheduleFreeSwitchRule by `make generate`. Do not edit.
#pragma once

#include "core/stage.h"

namespace fusedopt {

struct ScheduleFreeSwitchStage0 : StageDefaults {
  static constexpr const char* kId = "schedule_free_switch_0_f04c32978274";
  static constexpr unsigned kReads = 0b101;  // param, z
  static constexpr unsigned kWrites = 0b1;  // param
  static constexpr unsigned kWeightCopies = 0b100;  // z
  static constexpr int kSlots = 3;

  struct Coefficients {
    float share;
  };

  static FUSEDOPT_INLINE void prologue(const Scalars& tensor, Coefficients& k) {
    const double train_mode = tensor.option(4);
    const double beta1 = tensor.option(5);
    const double share = select(train_mode != 0.0, 1.0 - 1.0 / beta1, 1.0 - beta1);
    k.share = float(share);
  }

  static FUSEDOPT_INLINE void sweep(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats param = x[0];
    const Floats z = x[2];
    const Floats new_param = param + k.share * (z - param);
    x[0] = new_param;
  }
};

}  // namespace fusedopt
