"""The list of all optimizer classes.

A class that is imported here appears in `fusedopt`, in `fusedopt.reference` and in `create`.
"""

from fusedopt.base.optimizer import FusedOptimizer as _FusedOptimizer
from fusedopt.optim.adabelief import AdaBelief as AdaBelief
from fusedopt.optim.adabound import AdaBound as AdaBound
from fusedopt.optim.adadelta import Adadelta as Adadelta
from fusedopt.optim.adafactor import Adafactor as Adafactor
from fusedopt.optim.adagrad import Adagrad as Adagrad
from fusedopt.optim.adam import Adam as Adam, AdamW as AdamW
from fusedopt.optim.adamax import Adamax as Adamax
from fusedopt.optim.adamp import SGDP as SGDP, AdamP as AdamP
from fusedopt.optim.adan import Adan as Adan
from fusedopt.optim.ademamix import AdEMAMix as AdEMAMix
from fusedopt.optim.apex import (
    FusedAdagrad as FusedAdagrad,
    FusedAdam as FusedAdam,
    FusedLAMB as FusedLAMB,
    FusedMixedPrecisionLamb as FusedMixedPrecisionLamb,
    FusedNovoGrad as FusedNovoGrad,
    FusedSGD as FusedSGD,
)
from fusedopt.optim.came import CAME as CAME
from fusedopt.optim.custom import RuleOptimizer as RuleOptimizer
from fusedopt.optim.lamb import Lamb as Lamb
from fusedopt.optim.lars import LARS as LARS
from fusedopt.optim.lion import Lion as Lion
from fusedopt.optim.madgrad import MADGRAD as MADGRAD
from fusedopt.optim.muon import Muon as Muon
from fusedopt.optim.nadam import NAdam as NAdam
from fusedopt.optim.normuon import NorMuon as NorMuon
from fusedopt.optim.novograd import NovoGrad as NovoGrad
from fusedopt.optim.onebit import OnebitAdam as OnebitAdam
from fusedopt.optim.prodigy import Prodigy as Prodigy
from fusedopt.optim.radam import RAdam as RAdam
from fusedopt.optim.rmsprop import RMSprop as RMSprop
from fusedopt.optim.schedule_free import (
    AdamWScheduleFree as AdamWScheduleFree,
    RAdamScheduleFree as RAdamScheduleFree,
    SGDScheduleFree as SGDScheduleFree,
)
from fusedopt.optim.sgd import SGD as SGD
from fusedopt.optim.sm3 import SM3 as SM3
from fusedopt.optim.sophia import SophiaG as SophiaG
from fusedopt.optim.stable_adamw import StableAdamW as StableAdamW
from fusedopt.optim.yogi import Yogi as Yogi

#: Every class above, by name.
CLASSES: dict[str, type[_FusedOptimizer]] = {
    name: value for name, value in globals().items() if isinstance(value, type) and name[0] != "_"
}

#: The classes that `create` offers. `RuleOptimizer` is left out because it needs a rule.
OPTIMIZERS = {name: value for name, value in CLASSES.items() if name != "RuleOptimizer"}
