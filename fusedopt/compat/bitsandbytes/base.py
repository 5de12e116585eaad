"""What all of bitsandbytes' classes have in common: the arguments that choose their storage."""

from __future__ import annotations

import importlib.util
import inspect
import sys
from typing import Any, cast

import torch

from fusedopt.base.keywords import AllKeywords
from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.base.upstream_names import RefusedAttribute
from fusedopt.compat.bitsandbytes import paging
from fusedopt.compat.bitsandbytes.overrides import Overrides, state_dtype_for
from fusedopt.schema import checks
from fusedopt.schema.lineage import is_ours
from fusedopt.state import plain
from fusedopt.state.types import Change, Group, Settings

#: The only value that each of these arguments may have.
_ONLY = {"args": None, "percentile_clipping": 100, "block_wise": True}
#: bitsandbytes' step calls these methods, and fusedopt's does not.
_STEP_METHODS = ("update_step", "init_state", "get_config", "get_state_buffer", "prefetch_state")
#: The key under which a pickle has `Overrides.by_param`.
_OVERRIDES = "state_dtype_by_param"

_SHARED_HELP = """\
    optim_bits: 8 or 32, the bits of each state. A class with "8bit" or "32bit" in its name keeps
        to that.
    min_8bit_size: a parameter with fewer elements keeps fp32 state. Whatever you pass, so does a
        matrix with under 4,096 elements or with rows whose length is no multiple of 8, and a
        vector with under 2 ** 19 elements.
    is_paged: switch on `offload_state` if the state would take over a tenth of the GPU's memory.
        Passing `offload_state` overrules this.
    args: must be None.
    percentile_clipping: must be 100, which means no clipping. Use `max_grad_norm` to clip.
    block_wise: must be True.
    state_dtype: follows the bits by default.
    master_weights: off by default. Pass True to keep fp32 master weights for 16-bit parameters.

Examples:
    >>> from fusedopt.compat.bitsandbytes import {name}
    >>> optimizer = {name}(model.parameters(), lr=1e-3)"""


class Keywords(AllKeywords, total=False):
    """The shared keywords, and two that bitsandbytes took before its release 0.50."""

    percentile_clipping: int
    block_wise: bool


class _ReprForTheTrainer(type):
    """transformers' Trainer imports bitsandbytes if it finds that word in the text of a class.

    It then registers the embeddings for fp32 state. So the word stays in a class's `repr` only if
    that import would succeed.
    """

    def __repr__(cls) -> str:
        is_installed = sys.modules.get("bitsandbytes") or importlib.util.find_spec("bitsandbytes")
        text = super().__repr__()
        return text if is_installed else text.replace(".bitsandbytes", ".bnb")


class BitsandbytesOptimizer(FusedOptimizer, metaclass=_ReprForTheTrainer):
    # What the name of a class says: its bits unless `optim_bits` chooses them, and "Paged".
    _bits: int | None = None
    is_paged = False

    _help_on_options = ""
    #: Whether it has yet to be decided if this optimizer offloads its state.
    _may_page = False

    args = RefusedAttribute("Set optimizer.min_8bit_size or optimizer.state_dtype.")
    mng = RefusedAttribute("Call GlobalOptimManager.get_instance().")
    optimizer_name = RefusedAttribute("Build the class of the algorithm that you want.")

    def __init_subclass__(cls, **keywords: Any) -> None:
        """Complete the docstring with the arguments of the class's family, and the shared ones."""
        if cls.__doc__ and is_ours(cls):
            summary, _, options = inspect.cleandoc(cls.__doc__).partition("\n\nArgs:\n")
            cls._help_on_options = options or cls._help_on_options
            shared = _SHARED_HELP.format(name=cls.__name__)
            cls.__doc__ = f"{summary}\n\nArgs:\n{cls._help_on_options}\n{shared}"
        super().__init_subclass__(**keywords)

    def _take_arguments(
        self, given: Keywords, optim_bits: int, args: None, min_8bit_size: int, is_paged: bool
    ) -> AllKeywords:
        """Check and keep bitsandbytes' own arguments. Return those for `FusedOptimizer`."""
        kind, keywords = type(self), dict[str, Any](given, args=args)
        if name := next((name for name in _STEP_METHODS if hasattr(kind, name)), None):
            raise TypeError(
                f"{kind.__name__} defines {name}, which only bitsandbytes' own step calls. Derive "
                "it from the real package's class, as under `run --keep bitsandbytes`"
            )
        for name, only in _ONLY.items():
            if (value := keywords.pop(name, only)) != only:
                raise ValueError(f"{name}={value!r} is not supported; leave it at {only!r}")
        checks.switch("is_paged", is_paged)
        self.is_paged = self.is_paged or bool(is_paged)
        self._may_page = self.is_paged and "offload_state" not in keywords
        self.min_8bit_size = plain.of(min_8bit_size)
        checks.non_negative("min_8bit_size", self.min_8bit_size)
        self._overrides = Overrides()
        asked = state_dtype_for(optim_bits)
        keywords.setdefault("state_dtype", state_dtype_for(self._bits) if self._bits else asked)
        keywords.setdefault("master_weights", False)
        return cast(AllKeywords, keywords)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        if self._may_page:
            paging.register(self)

    def _settings(self) -> Settings:
        # The constructor asks before there are any groups.
        own = self._overrides.state_dtypes(vars(self).get("param_groups", ()))
        least = int(self.min_8bit_size)
        return super()._settings()._replace(least_8bit_numel=least, own_state_dtypes=own)

    def _begin_step(self) -> Change | None:
        self._overrides.check(self.param_groups)
        self._decide_on_paging()
        self._may_page = False
        return None

    def _decide_on_paging(self) -> None:
        """A model may reach its GPU late, so this is called whenever state may first be created."""
        # A CUDA graph cannot capture a step that offloads.
        if self._may_page and not self.capturable and paging.should_offload(self):
            self.offload_state, self._may_page = True, False

    def load_state_dict(self, state_dict: dict[str, Any], move_to_device: bool = True) -> None:
        """Load a checkpoint of this class or of bitsandbytes. A refusal changes nothing.

        Args:
            move_to_device: has no effect. With False, bitsandbytes only moves the state later.
        """
        self._decide_on_paging()
        super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        # A copy has other parameters, of which no `GlobalOptimManager` knows.
        self._overrides.state_dtypes(self.param_groups)
        return super().__getstate__() | {
            _OVERRIDES: self._overrides.by_param,
            "_may_page": self._may_page,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        vars(self).setdefault("_overrides", Overrides(state.pop(_OVERRIDES, None)))
        super().__setstate__(state)


def parsed_betas(betas: Any) -> Any:
    """bitsandbytes also takes the betas as text, such as "(0.9, 0.95)"."""
    if not isinstance(betas, str):
        return betas
    try:
        return tuple(map(float, betas.strip("()[] ").split(",")))
    except ValueError:
        raise ValueError(f'betas must be numbers such as "(0.9, 0.95)", not {betas!r}') from None


def refuse_ignored(optimizer: torch.optim.Optimizer, twin: str, **options: Any) -> None:
    """Raise for an option that bitsandbytes takes and ignores, since applying it changes the run.

    `twin` names the class of fusedopt that applies it.
    """
    if name := next((name for name, value in options.items() if value), None):
        raise ValueError(
            f"bitsandbytes' {type(optimizer).__name__} ignores {name}={options[name]!r}. Leave it "
            f"out to train as bitsandbytes does, or use fusedopt.{twin}, which applies it"
        )
