"""The class `Rule`, the two arguments of its `update`, and `execute`, which runs a rule."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import itertools
import re
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from fusedopt.lang.contents import Contents
from fusedopt.lang.extents import ALL_TENSORS, ELEMENTS, TENSOR, Extent
from fusedopt.lang.functions import minimum, total, where
from fusedopt.lang.values import (
    SCALAR,
    Machine,
    Operand,
    Reduction,
    Request,
    RuleError,
    Transform,
    Value,
    ValueType,
    extent_of,
    payload_of,
    require_numbers,
    spread,
)

Sweeps = Generator[Reduction | Sequence[Reduction] | Transform, Any, None]

#: The slot in which a value waits for `Rule.transform`. It is scratch memory, and always bf16.
TRANSFORMED = "transformed"

_RESERVED = {"param", "grad", "step", "grad_norm", "length", "master_param", "master_low_bits"}


@dataclasses.dataclass(frozen=True)
class Rule:
    """An optimizer's mathematics, for one parameter.

    Subclass it, declare the state, write `update`, and pass an instance to `RuleOptimizer`:

        class Momentum(fusedopt.Rule):
            state = ("velocity",)

            def update(self, x, o):
                x.velocity = o.momentum * x.velocity + x.grad
                x.param -= o.lr * x.velocity

        optimizer = fusedopt.RuleOptimizer(model.parameters(), Momentum(), lr=0.1, momentum=0.9)

    `update` is traced and compiled into kernels, so it computes with symbolic values, and not with
    tensors. It may use Python's arithmetic and comparisons, and the functions of `fusedopt.lang`.
    The optimizer handles dtypes, master weights, devices, clipping and sharding.

    Declare state in `state`, `line_state`, `scalars` and `shared_scalars`, as class attributes or
    as properties. State starts at zero, unless `starts_as_param` names it.

    Hyperparameters are read from `o` on every step, so changing them compiles nothing. A switch
    that changes which state exists, such as `amsgrad`, is instead a field of the rule, under
    `@dataclass(frozen=True)`. Plain `if` may test a field, and each setting of the fields is
    compiled as a separate variant.

    Attributes:
        name: identifies the rule in checkpoints. For a class `MyLionRule`, it is "my_lion".
        counts_steps: set it to False if running the rule must not advance `x.step`.
        restarts_with_new_state: set it to True if state cannot be added in mid-run. A change to
            a variant with more state then resets the parameter's other state and its step count.
    """

    name: ClassVar[str]
    counts_steps: ClassVar[bool] = True
    restarts_with_new_state: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            # Checkpoints store this name, so the way in which it is derived must never change.
            words = re.findall(r"[A-Za-z][a-z0-9]*", cls.__name__.removesuffix("Rule"))
            cls.name = "_".join(words).lower() or "rule"

    @property
    def state(self) -> tuple[str, ...]:
        """The names of the state with one number for each element, such as `("exp_avg",)`."""
        return ()

    @property
    def line_state(self) -> Mapping[str, Extent]:
        """The state with one number for each row, each column, or each index of an axis.

        Each name maps to its lines, as in `{"row_avg": ROWS, "column_avg": COLUMNS}`.
        """
        return {}

    @property
    def scalars(self) -> tuple[str, ...]:
        """The names of the state with one float64 number for the whole tensor.

        Leave out `step`, which every parameter has.
        """
        return ()

    @property
    def shared_scalars(self) -> tuple[str, ...]:
        """The names of the state with one float64 number for the whole optimizer.

        A new value may depend only on these, on options, and on sums over `ALL_TENSORS`. Each group
        shows the number under its name, and the first group's gives the value to start from.
        """
        return ()

    @property
    def starts_as_param(self) -> tuple[str, ...]:
        """Names of the per-element state that starts as a copy of the parameter.

        This state is never stored in fewer than 32 bits.
        """
        return ()

    @property
    def needs_fp32(self) -> tuple[str, ...]:
        """Names of further per-element state that is never stored in fewer than 32 bits."""
        return ()

    @property
    def holds(self) -> Mapping[str, Contents]:
        """The per-element state that `state_dtype="8bit"` may store in one byte.

        Each name maps to the `Contents` that select its encoding, as in
        `{"exp_avg": SIGNED, "exp_avg_sq": SQUARES}`. Under that setting, state that is not named
        here stays in fp32. Names that this variant lacks are ignored.
        """
        return {}

    def for_rank(self, rank: int) -> Rule:
        """Return the rule to run on a parameter that has `rank` axes. The default is `self`.

        Override it if the mathematics depends on the shape. For example, a rule that uses `ROWS`
        needs another variant for vectors.
        """
        return self

    def update(self, x: Parameter, o: Options) -> Sweeps | None:
        """Take one step, by assigning to `x.param` and to the state. Every rule defines this.

        Args:
            x: the parameter, with `x.param`, `x.grad`, `x.step` and the declared state.
            o: the options of the parameter's group, such as `o.lr`.

        To combine elements, yield `total`, `mean`, `norm` or `peak`, alone or in a tuple:

            size = yield norm(x.grad)
            x.param -= o.lr * x.grad / (size + o.eps)

        Each `yield` ends a sweep over the tensor, and stores whatever was assigned. Variables that
        were computed from `x.param`, `x.grad` or the state are invalid afterwards, so read those
        from `x` again. Options and the results of reductions stay valid.
        """
        raise NotImplementedError

    def transform(self, tensors: Tensor, options: Mapping[str, Any]) -> Tensor | None:
        """Work with torch's operations on what `update` has yielded as `transformed(value)`.

        Return the result, or overwrite `tensors` with it, which saves a copy.

        Args:
            tensors: the bf16 values of several parameters of one shape and group, stacked along a
                new first axis. Under sharding, each whole tensor reaches one process.
            options: the options of that group, as a dict.
        """
        raise NotImplementedError

    def transform_bytes(
        self, shape: Sequence[int], device: torch.device, options: Mapping[str, Any]
    ) -> int:
        """The most memory that `transform` allocates for tensors of this shape. The default is 0.

        A step that cannot get so much fails before it has written anything.
        """
        return 0

    @property
    def batch_axes(self) -> int:
        """How many leading axes of a parameter `transform` treats as a batch. The default is 0.

        For a stack of experts' matrices it would be 1. Shards that cut only those axes are
        transformed where they are, without being gathered.
        """
        return 0

    @property
    def transforms(self) -> bool:
        """Whether the rule defines a `transform` method."""
        return type(self).transform is not Rule.transform

    def clip(self, grad_norm: Value, o: Options) -> Value:
        """Return the factor for the gradients that brings `grad_norm` within `o.max_grad_norm`.

        `grad_norm` is the norm of all gradients. The default has the formula of torch's
        `clip_grad_norm_`. Override it to reproduce an optimizer that clips in another way.
        """
        return _clip_factor(grad_norm, o.max_grad_norm)

    def grad_factor(self, x: Parameter, o: Options) -> Operand:
        """Return the per-tensor factor by which the stored gradient is multiplied to give `x.grad`.

        The default undoes the loss scale, clips, and negates under `maximize`.
        """
        clip = where(o.max_grad_norm, self.clip(x._norm_for_clipping("grad_norm"), o), 1)
        own_clip = _clip_factor(x._norm_for_clipping("tensor_grad_norm"), o.max_tensor_grad_norm)
        clip = where(o.max_tensor_grad_norm, minimum(own_clip, clip), clip)
        return where(o.maximize, -clip, clip) / o.grad_scale

    @functools.cached_property
    def stored(self) -> dict[str, Extent]:
        """The extent of each declared state, by name. Raises `RuleError` for an invalid name."""
        if any(isinstance(names, str) for names in (self.state, self.scalars, self.shared_scalars)):
            raise RuleError('state and scalars are tuples of names: write ("exp_avg",)')
        if ALL_TENSORS in self.line_state.values():
            raise RuleError("state for all tensors is declared in shared_scalars")
        names = [*self.state, *self.line_state, *self.scalars, *self.shared_scalars]
        for name in names:
            # These are the keys under which another state is stored in eight bits.
            is_taken = any(name in (f"{n}_codes", f"{n}_exponents") for n in self.state)
            is_taken |= name == TRANSFORMED and self.transforms
            if is_taken or name in _RESERVED or names.count(name) > 1 or not _is_plain_name(name):
                raise RuleError(f"state cannot be called {name!r}: choose another name")
        by_element = dict.fromkeys(self.state, ELEMENTS)
        return {**by_element, **self.line_state, **dict.fromkeys(self.scalars, TENSOR)}

    @property
    def always_fp32(self) -> tuple[str, ...]:
        # A rule pulls the weights towards their copy, and so towards the copy's rounding errors.
        return (*self.starts_as_param, *self.needs_fp32)

    @functools.cached_property
    def narrowable(self) -> dict[str, Contents]:
        """The entries of `holds` that name state of this variant, after validation."""
        found = {name: self.holds[name] for name in self.state if name in self.holds}
        for name, contents in found.items():
            if not isinstance(contents, Contents):
                raise RuleError(f"{name!r} holds SIGNED, SQUARES or MAGNITUDES, not {contents!r}")
            if name in self.starts_as_param:
                raise RuleError(f"{name!r} copies the weights, so it cannot be listed in holds")
            if name in self.needs_fp32:
                raise RuleError(f"{name!r} cannot be listed in both needs_fp32 and holds")
        return found

    @functools.cached_property
    def extents(self) -> dict[str, Extent]:
        """The extent of everything that the rule can load: "param", "grad", state and scratch."""
        scratch = {TRANSFORMED: ELEMENTS} if self.transforms else {}
        shared = dict.fromkeys(self.shared_scalars, TENSOR)
        return {"param": ELEMENTS, "grad": ELEMENTS, **self.stored, **shared, **scratch}

    @property
    def unwrapped(self) -> Rule:
        """The optimizer's own rule, without an average of the weights around it."""
        return self

    @property
    def variant_name(self) -> str:
        """The rule's name with the fields that are set, such as "adam_amsgrad"."""
        settings = [(name, value) for name, value in dataclasses.asdict(self).items() if value]
        words = [self.name, *(name if on is True else f"{name}{on}" for name, on in settings)]
        return re.sub(r"\W", "_", "_".join(words), flags=re.ASCII)

    def variants(self, ranks: Iterable[int] = range(6)) -> list[Rule]:
        """The distinct rules that `for_rank` gives, for every setting of the boolean fields."""
        names = [name for name, value in dataclasses.asdict(self).items() if type(value) is bool]
        settings = itertools.product((False, True), repeat=len(names))
        rules = []
        for setting in settings:
            # A rule's `__post_init__` may refuse some combinations.
            with contextlib.suppress(ValueError, AssertionError):
                rules.append(dataclasses.replace(self, **dict(zip(names, setting, strict=True))))
        return list(dict.fromkeys(rule.for_rank(rank) for rule in rules for rank in ranks))


def _clip_factor(norm: Value, limit: Value) -> Value:
    padded_norm = norm + 1e-6
    # A NaN norm gives 0, as an infinite one does. A NaN factor would ruin every element.
    return where(padded_norm <= limit, 1, where(padded_norm > limit, limit / padded_norm, 0))


def _is_plain_name(name: str) -> bool:
    return re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) is not None


class Options:
    """The argument `o` of `Rule.update`: the hyperparameters of the parameter's group.

    Each attribute, such as `o.lr`, is a per-tensor value that is read anew on every step. `betas`
    arrive as `o.beta1`, `o.beta2` and so on. A switch arrives as 0 or 1, for `where` to test.
    """

    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    def __getattr__(self, name: str) -> Value:
        return Value(self._machine, SCALAR, self._machine.read("option", name))


class _Stored(Value):
    """The parameter or a state, as read from `x`. It notes any `*=` or the like that it meets.

    `v = x.exp_avg; v *= 0.9` would update a tensor, but here it only rebinds `v`. The note lets the
    sweep's end raise an error if the rule never assigns the result.
    """

    __slots__ = ("_name", "_updated")

    def __init__(self, value: Value, name: str, updated: set[str]) -> None:
        super().__init__(value.machine, value.kind, value.payload)
        self._name, self._updated = name, updated

    def _note_update(self, other: Operand) -> Any:
        self._updated.add(self._name)
        # Python goes on to the plain operator, and binds its result to the variable.
        return NotImplemented

    __iadd__ = __isub__ = __imul__ = __itruediv__ = _note_update


class Parameter:
    """The argument `x` of `Rule.update`: one parameter, with its gradient and its state.

    Attributes:
        param: the weight, or its fp32 master if it has one. Assign to it to take the step.
        grad: the gradient, unscaled, clipped, and negated under `maximize`.
        step: the number of this step, which is 1 on the first.
        grad_norm: the norm of all gradients, before clipping. Reading it makes each step take
            an extra pass over the gradients.

    Each state that the rule declares is an attribute too. Only `param` and the state can be
    assigned, and only an assignment to an attribute of `x` stores a value.
    """

    _rule: Rule
    _machine: Machine
    _current: dict[str, Value]
    _stores: dict[str, Any]
    #: The names whose value was the left side of `+=` or the like in this sweep.
    _updated: set[str]

    def __init__(self, rule: Rule, machine: Machine) -> None:
        vars(self).update(_rule=rule, _machine=machine, _current={}, _stores={}, _updated=set())

    def length(self, per: Extent = TENSOR) -> Value:
        """The number of elements in the tensor, or in each line of `per`, as a per-tensor value.

        For a matrix, `x.length(ROWS)` is the length of a row, and so the number of columns. For a
        sharded parameter, it counts the elements of all shards.
        """
        if per == ALL_TENSORS:
            raise RuleError("x.length counts within one tensor, and cannot go over ALL_TENSORS")
        return Value(self._machine, SCALAR, self._machine.read("length", per))

    def __getattr__(self, name: str) -> Value:
        if name not in self._current:
            self._current[name] = self._read(name)
        return self._current[name]

    def __setattr__(self, name: str, value: Operand) -> None:
        extent = self._rule.extents.get(name)
        if extent is None or name == "grad":
            raise RuleError(f"x.{name} cannot be assigned: only x.param and declared state can")
        if extent != ELEMENTS and extent_of(value) not in (TENSOR, extent):
            holder = "a tensor" if extent == TENSOR else f"for each of the {extent.name}"
            raise RuleError(f"x.{name} holds one number {holder}: yield a total or a norm first")
        require_numbers(value)
        stored = payload_of(value if extent == TENSOR else spread(self._machine, value, extent))
        self._machine.suggest_name(stored, f"new_{name}")
        self._stores[name] = stored
        self._current[name] = Value(self._machine, ValueType(extent), stored)

    def _read(self, name: str) -> Value:
        machine = self._machine
        if name in ("step", "grad_norm"):
            return Value(machine, SCALAR, machine.read("given", name))
        if name not in self._rule.extents:
            raise RuleError(f"x.{name} is not among the state that {self._rule.name} declares")
        value_type = ValueType(self._rule.extents[name])
        if name != "grad":
            stored = Value(
                machine, value_type, machine.read("slot" if value_type.varies else "scalar", name)
            )
            return _Stored(stored, name, self._updated)
        grad_factor = self._rule.grad_factor(self, Options(machine))
        scaled = Value(machine, value_type, machine.read("slot", name)) * grad_factor
        machine.suggest_name(scaled.payload, "scaled_grad")
        return scaled

    def _norm_for_clipping(self, name: str) -> Value:
        return Value(self._machine, SCALAR, self._machine.read("clipping", name))

    def _squared_norms(self) -> tuple[Reduction, Reduction]:
        """The sums of the squares of the weights, and of how far this sweep moves them."""
        weight = self.param
        if "param" not in self._stores:
            return total(weight * weight), total(spread(self._machine, 0, ELEMENTS))
        update = weight - self._read("param")
        return total(weight * weight), total(update * update)

    def _end_sweep(self, reductions: tuple[Reduction, ...]) -> list[Value]:
        for name in sorted(self._updated - self._stores.keys()):
            raise RuleError(
                f"the rule updates a variable that holds x.{name}, as in v *= 0.9, but that stores "
                f"nothing: write x.{name} *= 0.9, or assign x.{name} = v afterwards. For a "
                "temporary value, write v = v * 0.9"
            )
        requests = [
            Request(r.term.payload, r.term.kind.extent, r.per, r.is_peak, r.is_joint)
            for r in reductions
        ]
        payloads = self._machine.end_sweep(dict(self._stores), requests)
        self._current.clear()
        self._stores.clear()
        self._updated.clear()
        return [
            Value(self._machine, ValueType(reduction.per), payload)
            for reduction, payload in zip(reductions, payloads, strict=True)
        ]


def execute(rule: Rule, machine: Machine, tracks_norms: bool = False) -> Iterator[list[Value]]:
    """Run `rule` for one parameter on `machine`, which either computes or traces it.

    This generator yields the results of each sweep's reductions, so that the caller can combine
    them across shards before the rule goes on.

    With `tracks_norms`, the sweep that stores the weights has two more results, which the rule does
    not see: the squared norms of the new weights and of their change.
    """
    x, has_norms = Parameter(rule, machine), False

    def norms(is_last_chance: bool) -> tuple[Reduction, ...]:
        nonlocal has_norms
        if not (tracks_norms and ("param" in x._stores or (is_last_chance and not has_norms))):
            return ()
        if has_norms:
            raise RuleError("track_norms needs a rule that assigns x.param in one sweep only")
        has_norms = True
        return x._squared_norms()

    sweeps = rule.update(x, Options(machine))
    if not (sweeps is None or inspect.isgenerator(sweeps)):
        raise RuleError("update returns nothing: assign to x.param, as in x.param -= o.lr * g")
    answer: Any = None
    while sweeps is not None:
        try:
            asked = sweeps.send(answer)
        except StopIteration:
            break
        if isinstance(asked, Transform):
            if not rule.transforms:
                raise RuleError("a rule that yields transformed(...) needs a `transform` method")
            setattr(x, TRANSFORMED, asked.value)
            yield x._end_sweep(norms(False))
            answer = Value(machine, ValueType(ELEMENTS), machine.read("slot", TRANSFORMED))
            continue
        several = isinstance(asked, tuple | list)
        reductions: Any = tuple(asked) if several else (asked,)
        if not all(isinstance(reduction, Reduction) for reduction in reductions):
            raise RuleError("a rule yields total(...), mean(...), norm(...) or peak(...)")
        yield (results := x._end_sweep((*reductions, *norms(False))))
        answers = tuple(r.result(value) for r, value in zip(reductions, results, strict=False))
        answer = answers if several else answers[0]
    if last := norms(True):
        yield x._end_sweep(last)
    elif x._stores or x._updated:
        x._end_sweep(())
