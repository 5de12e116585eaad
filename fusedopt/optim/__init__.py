"""The optimizers: the base class, and a file for each family with its rule and its classes."""

from fusedopt.lang.program import Program
from fusedopt.lang.rule import Rule, built_in_rules
from fusedopt.lang.tracer import trace
from fusedopt.optim import catalogue, dummy  # noqa: F401
from fusedopt.optim.base import FusedOptimizer

#: Every class of the catalogue, by name.
CLASSES: dict[str, type[FusedOptimizer]] = {
    name: value for name, value in vars(catalogue).items() if isinstance(value, type)
}

#: The classes that `create` offers. `RuleOptimizer` is left out because it needs a rule.
OPTIMIZERS = {name: value for name, value in CLASSES.items() if name != "RuleOptimizer"}

#: Every rule that the imports above define. The native modules hold all variants of each.
COMPILED_RULES = tuple(sorted(built_in_rules(), key=lambda rule: rule.name))

# Each rule has a second set of kernels for `track_norms`, which would nearly double the build time.
# So only these rules have theirs in full. The others' run on Triton, or in a CPU's general loops.
_MOST_USED = ("adam", "adan", "lamb", "lars", "muon", "sgd")
# These rules take no optimizer's step.
_NEVER_TRACKED = (
    "grad_statistics",
    "scale",
    "schedule_free_switch",
    "sophia_hessian",
    "weight_norm",
)


def compiled_programs(rule: Rule) -> dict[Program, bool]:
    """The programs of `rule` in the native modules, each with whether it is compiled in full."""
    # A variant may be another rule, as Muon's for vectors is.
    variants = [variant for variant in rule.variants() if variant.name == rule.name]
    programs = {trace(variant): True for variant in variants}
    if rule.name not in _NEVER_TRACKED:
        programs |= {trace(variant, True): rule.name in _MOST_USED for variant in variants}
    return programs
