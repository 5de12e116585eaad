// Generated from the list of rules by `make generate`. Do not edit.
#pragma once

#include "core/engine.h"
#include "generated/survey.h"
#include "generated/adam.h"
#include "generated/adan.h"
#include "generated/lamb.h"
#include "generated/lars.h"

namespace fusedopt {

using Stages = StageList<
    SurveyStage0,
    AdamStage0,
    AdamAmsgradStage0,
    AdanStage0,
    LambStage0,
    LambStage1,
    LarsStage0,
    LarsStage1,
    LarsMomentumStage0,
    LarsMomentumStage1>;

}  // namespace fusedopt
