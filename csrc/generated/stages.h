// Generated from the list of rules by `make generate`. Do not edit.
#pragma once

#include "generated/adabelief.h"
#include "generated/adabound.h"
#include "generated/adadelta.h"
#include "generated/adafactor.h"
#include "generated/adagrad.h"
#include "generated/adam.h"
#include "generated/adamax.h"
#include "generated/adamp.h"
#include "generated/adamw_schedule_free.h"
#include "generated/adan.h"
#include "generated/dummy.h"
#include "generated/grad_statistics.h"
#include "generated/lamb.h"
#include "generated/lars.h"
#include "generated/madgrad.h"
#include "generated/nadam.h"
#include "generated/novograd.h"
#include "generated/onebit_adam.h"
#include "generated/radam.h"
#include "generated/scale.h"
#include "generated/schedule_free_switch.h"
#include "generated/sgd.h"
#include "generated/sgd_schedule_free.h"
#include "generated/sgdp.h"
#include "generated/sm3.h"
#include "generated/sophia.h"
#include "generated/sophia_hessian.h"
#include "generated/yogi.h"

namespace fusedopt {

using Stages = List<
    AdabeliefStage0,
    AdabeliefAmsgradStage0,
    AdaboundStage0,
    AdaboundAmsboundStage0,
    AdadeltaStage0,
    AdafactorStage0,
    AdafactorStage1,
    AdafactorFactoredStage0,
    AdafactorFactoredStage1,
    AdafactorFactoredStage2,
    AdafactorFactoredStage3,
    AdafactorFactoredStage4,
    AdafactorFactoredStage5,
    AdafactorFactoredStage6,
    AdafactorFactoredStage7,
    AdafactorFactoredStage8,
    AdafactorFactoredStage9,
    AdafactorMomentumStage0,
    AdafactorMomentumStage1,
    AdafactorMomentumFactoredStage0,
    AdafactorMomentumFactoredStage1,
    AdafactorMomentumFactoredStage2,
    AdafactorMomentumFactoredStage3,
    AdafactorMomentumFactoredStage4,
    AdafactorMomentumFactoredStage5,
    AdafactorMomentumFactoredStage6,
    AdafactorMomentumFactoredStage7,
    AdafactorMomentumFactoredStage8,
    AdafactorMomentumFactoredStage9,
    AdagradStage0,
    AdamStage0,
    AdamAmsgradStage0,
    AdamaxStage0,
    AdampStage0,
    AdampProjectsStage0,
    AdampProjectsStage1,
    AdampProjectsStage2,
    AdampProjectsStage3,
    AdamwScheduleFreeStage0,
    AdanStage0,
    DummyStage0,
    GradStatisticsStage0,
    GradStatisticsZerosStage0,
    LambStage0,
    LambStage1,
    LarsStage0,
    LarsStage1,
    LarsMomentumStage0,
    LarsMomentumStage1,
    MadgradStage0,
    MadgradMomentumStage0,
    NadamStage0,
    NovogradStage0,
    NovogradStage1,
    NovogradMaxNormStage0,
    NovogradMaxNormStage1,
    OnebitAdamStage0,
    RadamStage0,
    ScaleStage0,
    ScheduleFreeSwitchStage0,
    SgdStage0,
    SgdMomentumStage0,
    SgdScheduleFreeStage0,
    SgdpStage0,
    SgdpProjectsStage0,
    SgdpProjectsStage1,
    SgdpProjectsStage2,
    SgdpProjectsStage3,
    Sm3Stage0,
    Sm3Axes2Stage0,
    Sm3Axes2Stage1,
    Sm3Axes2Stage2,
    Sm3Axes3Stage0,
    Sm3Axes3Stage1,
    Sm3Axes3Stage2,
    Sm3Axes3Stage3,
    Sm3Axes4Stage0,
    Sm3Axes4Stage1,
    Sm3Axes4Stage2,
    Sm3Axes4Stage3,
    Sm3Axes4Stage4,
    Sm3Axes5Stage0,
    Sm3Axes5Stage1,
    Sm3Axes5Stage2,
    Sm3Axes5Stage3,
    Sm3Axes5Stage4,
    Sm3Axes5Stage5,
    Sm3MomentumStage0,
    Sm3MomentumAxes2Stage0,
    Sm3MomentumAxes2Stage1,
    Sm3MomentumAxes2Stage2,
    Sm3MomentumAxes3Stage0,
    Sm3MomentumAxes3Stage1,
    Sm3MomentumAxes3Stage2,
    Sm3MomentumAxes3Stage3,
    Sm3MomentumAxes4Stage0,
    Sm3MomentumAxes4Stage1,
    Sm3MomentumAxes4Stage2,
    Sm3MomentumAxes4Stage3,
    Sm3MomentumAxes4Stage4,
    Sm3MomentumAxes5Stage0,
    Sm3MomentumAxes5Stage1,
    Sm3MomentumAxes5Stage2,
    Sm3MomentumAxes5Stage3,
    Sm3MomentumAxes5Stage4,
    Sm3MomentumAxes5Stage5,
    SophiaStage0,
    SophiaHessianStage0,
    YogiStage0>;

using TiledPrograms = List<
    AdafactorFactoredStages,
    AdafactorMomentumFactoredStages,
    AdampProjectsStages,
    SgdpProjectsStages,
    Sm3Axes2Stages,
    Sm3Axes3Stages,
    Sm3Axes4Stages,
    Sm3Axes5Stages,
    Sm3MomentumAxes2Stages,
    Sm3MomentumAxes3Stages,
    Sm3MomentumAxes4Stages,
    Sm3MomentumAxes5Stages>;

}  // namespace fusedopt
