"""The optimizers: a file for each family, with its rule and its classes."""

from fusedopt.lang import Rule
from fusedopt.lang.survey import Survey
from fusedopt.optim.adam import AdamRule
from fusedopt.optim.adan import AdanRule
from fusedopt.optim.lamb import LambRule
from fusedopt.optim.lars import LarsRule

#: The rules that are compiled into the native modules.
COMPILED_RULES: tuple[type[Rule], ...] = (Survey, AdamRule, AdanRule, LambRule, LarsRule)
