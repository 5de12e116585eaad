"""Which library a step gets, and what happens where none can be compiled."""

import warnings

import pytest
import torch

import fusedopt
from fusedopt.backends import selection
from fusedopt.backends.native import cache, choice, library
from fusedopt.backends.native.backend import NativeBackend
from fusedopt.backends.tables.layout import kernel_format
from fusedopt.catalogue import OPTIMIZERS
from fusedopt.cli import programs
from fusedopt.lang import total
from fusedopt.plan.backend import UnavailableError
from tests.support.bits import assert_same_contents, contents
from tests.support.cases import EIGHT_BIT_STORAGE, OPTIONS, STORAGE, case_id, required
from tests.support.runs import Run, assert_moved, assert_parity, normal, typical
from tests.support.targets import CPU, REFERENCE, Target

AUTO = Target("auto", "auto")
BLOCKS = [(64, 64)]


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """A new process on a new machine. Gives a function that lists what has been compiled."""
    monkeypatch.setenv("FUSEDOPT_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("FUSEDOPT_CPU_ISA", raising=False)
    forget()
    yield lambda: sorted(path.name.split("-")[0] for path in cache.folder().glob("*.so"))
    forget()


def forget():
    selection.availability.cache_clear()
    selection._warn_once.cache_clear()


@pytest.fixture(params=["FUSEDOPT_JIT=0", "PATH=/nowhere", "CXX=false"])
def _no_compiler(request, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv(*request.param.split("="))


@pytest.mark.usefixtures("_no_compiler")
@pytest.mark.parametrize("name", [*programs.CORE, "FusedAdam", "FusedLAMB"])
def test_the_core_needs_no_compiler(empty_cache, name, monkeypatch):
    monkeypatch.setattr(NativeBackend, "large_step", 1)
    for storage in STORAGE | EIGHT_BIT_STORAGE:
        run = typical(AUTO, name, BLOCKS, storage, max_grad_norm=1.0).train([1])
        assert run.optimizer.backends_used == {"cpu"}
    assert not empty_cache()


@pytest.mark.usefixtures("_no_compiler")
def test_without_a_compiler_another_optimizer_is_told_how_to_build_ahead(empty_cache):
    advice = "the kernels of lion.*python -m fusedopt build.*FUSEDOPT_RULES=all"
    with pytest.warns(UserWarning, match=f"(?s)slow reference.*{advice}"):
        run = typical(AUTO, "Lion").train([1])
    assert_same_contents(run.optimizer, typical(REFERENCE, "Lion").train([1]).optimizer)

    before = contents((named := typical(CPU, "Lion")).optimizer)
    with pytest.raises(UnavailableError, match=f"(?s){advice}"):
        named.train([1])
    assert_same_contents(named.optimizer, before)


def test_a_small_step_compiles_for_any_format_and_a_large_one_for_its_own(empty_cache, monkeypatch):
    for storage in ("fp32", "bf16-split"):
        typical(CPU, "Adagrad", BLOCKS, storage).train([1])
    assert empty_cache() == ["adagrad"]

    monkeypatch.setattr(NativeBackend, "large_step", 64 * 64)
    for _ in range(2):
        run = typical(CPU, "Adagrad", BLOCKS, "bf16-split").train([1])
        assert empty_cache() == ["adagrad"] * 2
        forget()
    expected = typical(REFERENCE, "Adagrad", BLOCKS, "bf16-split").train([1])
    assert_same_contents(run.optimizer, expected.optimizer)


def test_a_large_adamw_step_waits_for_no_compiler(empty_cache, monkeypatch):
    monkeypatch.setattr(NativeBackend, "large_step", 1)
    for storage in ("fp32", "bf16-master", "bf16-stochastic", "bf16-stochastic-8bit"):
        typical(CPU, "AdamW", BLOCKS, storage, max_grad_norm=1.0).train([1])
    assert not empty_cache()


def test_the_users_flags_cannot_make_the_arithmetic_inexact(empty_cache, monkeypatch):
    monkeypatch.setenv(
        "CXX", "g++ -march=native -Ofast -ffp-contract=fast -funsafe-math-optimizations"
    )
    values = [torch.cat([*normal([999], 0), torch.tensor([1e-40])])]
    assert_parity(CPU, "Adagrad", values, [values] * 3, weight_decay=0.1)
    assert empty_cache() == ["adagrad"]
    # Some compilers give a library built with -Ofast a constructor that flushes denormals.
    assert torch.tensor(1e-30) * 1e-10 > 0


def test_a_changed_header_changes_every_name(monkeypatch):
    target, original = library.cpu_target("portable"), library.headers()
    before = library.COMMON_KERNELS.file_name(target)
    for name in ("core/apply.h", "cpu/pack.h", "generated/layout.h"):
        with monkeypatch.context() as patch:
            patch.setattr(library, "headers", lambda name=name: {**original, name: ""})
            patch.setattr(library, "_digest_of_headers", library._digest_of_headers.__wrapped__)
            assert library.COMMON_KERNELS.file_name(target) != before


@pytest.mark.parametrize("case", [case for case in OPTIONS if case[0] in OPTIMIZERS], ids=case_id)
def test_building_ahead_covers_every_step_of_an_optimizer(case):
    name, options = case
    wanted = programs.named([name])
    assert set(wanted) <= set(programs.named([]))
    shapes = [(64, 64), (3,), (), (2, 2, 2), (2, 2, 2, 2)]
    for storage, track_norms in (("fp16-split-fp32grad", True), ("fp16-stochastic-8bit", False)):
        settings = {**required(name), **options, "track_norms": track_norms}
        # No build has two of these three together.
        if options.keys() & {"caution", "cautious_decay"}:
            settings |= dict(track_norms=False, ema_decay=None)
        settings["track_norms"] &= not settings.get("ema_decay")
        with warnings.catch_warnings():
            # Some optimizers have no state that could be stored in eight bits.
            warnings.simplefilter("ignore")
            run = Run(REFERENCE, name, normal(shapes, 0), storage, **settings).train([1])
        for kind in (batch.key for batch in run.optimizer.step_plan.batches):
            own = choice.as_seen_by(kind.program, kernel_format(kind.format))
            for engine in ("cpu", "cuda"):
                serving = choice.Libraries(kind.program, own, engine).all
                assert set(serving) & set(programs.libraries(wanted, engine))


#: The names of state must be plain, but those of a rule and of its options may be any text.
PLAIN = ["int", "x", "k", "tl", "NULL", "errno", "threadIdx", "Stage0"]
HOSTILE = [*PLAIN, "größe", "two\nlines\\", '"; $(touch made) */ #error', "../../up"]


def test_names_of_a_users_rule_stay_names(backend, tmp_path, monkeypatch):
    class Hostile(fusedopt.Rule):
        name = "../$(touch made); `touch made`\n#error -o\\"
        state = tuple(PLAIN[::2])
        scalars = tuple(PLAIN[1::2])

        def update(self, x, o):
            for state, scalar in zip(self.state, self.scalars, strict=True):
                setattr(x, scalar, getattr(x, scalar) + sum(getattr(o, name) for name in HOSTILE))
                setattr(x, state, getattr(x, state) + x.grad * getattr(x, scalar))
            float = yield total(sum(getattr(x, state) for state in self.state))
            x.param -= o.lr * float

    monkeypatch.chdir(tmp_path)
    options = {name: 0.1 * index for index, name in enumerate(HOSTILE)}
    values, gradients = normal([9], 0), [normal([9], 1)]
    run = assert_parity(
        backend, "RuleOptimizer", values, gradients, rule=Hostile(), lr=0.1, **options
    )
    assert_moved(run, values)
    assert not list(tmp_path.iterdir())
