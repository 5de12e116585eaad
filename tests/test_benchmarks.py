"""The benchmark compares like with like, and keeps its results when something fails."""

import pkgutil
import re
import sys

import pytest
import torch

from benchmarks import (
    __main__ as command,
    footprint,
    growth,
    models,
    real_gradients,
    results,
    training,
    tuning,
)
from benchmarks.cases import CASES, EIGHT_BIT, OPTIONS, TILED, TRAINING, Case, chosen_by
from benchmarks.contender import LEFT_OUT, NOT_INSTALLED, Contender, FaultError
from benchmarks.measure import measure
from benchmarks.peers import contenders, ours
from benchmarks.results import Row
from benchmarks.timing import Timing, has_lost
from fusedopt.backends import selection
from fusedopt.state.blocks import blocks_of
from tests.support.environment import ROOT, imported

CPU = torch.device("cpu")
REAL_MODELS = dict(models.MODELS)
# These two would compile for most of a minute.
WITHOUT_COMPILERS = ["DeepSpeed", "torch compiled"]


@pytest.fixture(autouse=True)
def small_models(monkeypatch):
    for model in models.MODELS:
        shapes = [(400, 2, 2)] if model in models.THIN else [(24, 16), (8, 4, 3, 3), (24,)]
        monkeypatch.setitem(models.MODELS, model, shapes)


def by_contender(rows):
    return {row.contender: row for row in rows}


def run_command(out, *arguments):
    without = [word for name in WITHOUT_COMPILERS for word in ("--without", name)]
    command.main([*arguments, "--device", "cpu", "--rounds", "2", "--out", str(out), *without])
    return results.load(out / "cpu.json")


def test_the_cases_of_eight_bit_state_have_matrices_that_take_it():
    """Any other matrix keeps fp32 state, whose time would pass for that of 8-bit state."""
    used = {case.model for case in CASES if case.condition in (*EIGHT_BIT, "formats")}
    matrices = [shape for model in used for shape in REAL_MODELS[model] if len(shape) > 1]
    assert matrices
    assert all(map(blocks_of, matrices))


def test_a_slow_case_runs_only_by_name():
    slow = Case("AdamW", "gpt2", "compiled")
    assert slow not in chosen_by(["*", "AdamW/gpt2/*"])
    assert chosen_by([slow.name]) == [slow]


@pytest.mark.parametrize(
    ("case", "libraries"),
    [
        ("Adam/gpt2/fp32", {"torch", "apex", "TransformerEngine", "DeepSpeed"}),
        ("AdamW/gpt2/mixed", {"torch", "apex", "TransformerEngine"}),
        ("AdamW/gpt2/mixed-fp16", {"torch", "apex", "TransformerEngine"}),
        ("AdamW/gpt2/stochastic", {"torch", "TransformerEngine", "DeepSpeed"}),
        ("Lamb/gpt2/fp32", {"timm", "apex"}),
    ],
)
def test_a_gpu_has_the_peers_that_apply(case, libraries):
    labels = [label for label, _ in contenders(*chosen_by([case]), torch.device("cuda"))]
    assert labels[0] == "fusedopt"
    assert {label.split()[0] for label in labels} - {"fusedopt"} == libraries


@pytest.mark.parametrize("condition", ["clipped", "mixed", "mixed-fp16"])
def test_every_chain_takes_our_step(condition, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    monkeypatch.setitem(OPTIONS, "AdamW", dict(lr=0.01, weight_decay=0.5))
    case, weights = Case("AdamW", "lora", condition), {}
    for label, build in contenders(case, CPU):
        torch.manual_seed(0)
        params = case.parameters(CPU)
        step = build(params).step
        # Adam ignores a constant factor, so clipping shows only when the norm changes.
        for scale in (10, 1e-3, 1e-2):
            for param in params:
                param.grad = scale * torch.randn_like(param)
            step()
        weights[label] = torch.cat([param.detach().flatten().float() for param in params])
    assert {"torch chain", "torch grad_scale"} < weights.keys()
    for label, values in weights.items():
        error = (values - weights["fusedopt"]).abs().max()
        assert error < (1e-6 if condition == "clipped" else 1e-3), label


# The conditions that are left out need a compiler, a process group, or a model of their own.
CONDITIONS = {case.condition for case in CASES} - {"compiled", "dtensor", *TRAINING}


@pytest.mark.parametrize("condition", sorted(CONDITIONS))
def test_a_condition_gives_figures(condition, monkeypatch):
    monkeypatch.setitem(models.MODELS, "tiny-200", [(16,)] * 8)
    rows = command.run_case(Case("AdamW", "tiny-200", condition), CPU, 2, WITHOUT_COMPILERS)
    # The development requirements have none of the peers that take 8-bit state.
    absent = {NOT_INSTALLED} if condition in EIGHT_BIT else set()
    assert {row.not_run for row in rows} <= {None, LEFT_OUT, *absent}
    timed = [row for row in rows if not row.not_run]
    assert (timed[0].contender, timed[0].backend, timed[0].time_over_ours) == ("fusedopt", "cpu", 1)
    peer = "fusedopt with the average" if condition == "averaged" else "torch"
    assert any(row.contender.startswith(peer) for row in timed)
    assert all(0 < row.share_of_limit <= 1 for row in timed if row.share_of_limit is not None)


@pytest.mark.parametrize("optimizer", TILED)
def test_a_thin_tensor_is_timed_beside_a_square(optimizer):
    case = Case(optimizer, "thin-Nx2x2")
    builders = {name: build for name, build in contenders(case, CPU) if "fusedopt" in name}
    rows = by_contender(measure(case, CPU, builders.items(), rounds=2))
    assert list(rows) == ["fusedopt", "fusedopt square", "limit"]
    assert rows["fusedopt"].parameters_mb == 4 * 1600 / 1e6
    square = builders["fusedopt square"](case.parameters(CPU)).optimizer
    assert square.param_groups[0]["params"][0].shape == (40, 40)


def test_the_footprint_is_the_most_that_is_held_at_once():
    def step():
        for _ in range(3):
            torch.empty(1_000_000, dtype=torch.uint8)

    assert 1_000_000 <= footprint.whole_peak(step, CPU) < 1_100_000


def test_the_training_model_is_gpt2():
    with torch.device("meta"):
        shapes = [tuple(param.shape) for param in training.Transformer().parameters()]
    assert sorted(shapes) == sorted(models._gpt2())


def test_a_training_step_is_charged_for_its_own_state(monkeypatch):
    small = training.Transformer(vocabulary=2000, context=4, width=64, depth=1)
    monkeypatch.setattr(training, "Transformer", lambda: small)
    monkeypatch.setitem(training.BATCH, "cpu", (1, 4))
    before = small.tokens.detach().clone()
    rows = command.run_case(Case("AdamW", "gpt2", "training"), CPU, 2, [])
    assert [row.contender for row in rows] == ["fusedopt", "torch chain", "torch grad_scale"]
    # Weights, gradients and two moments, with room for temporaries but not for more moments.
    assert all(4 <= row.peak_mb / row.parameters_mb < 6 for row in rows), rows
    assert not torch.equal(small.tokens, before)


@pytest.mark.parametrize("good_steps", [0, 2, 4])
def test_a_peer_that_fails_is_reported_beside_the_others(good_steps):
    def build(params):
        steps = iter(range(good_steps))
        return Contender(torch.optim.SGD(params), lambda: next(steps))

    case = Case("AdamW", "lora")
    builders = [("fusedopt", ours(case, "auto")), ("bad", build), ("good", ours(case, "auto"))]
    rows = by_contender(measure(case, CPU, builders, rounds=2))
    assert rows["bad"] == Row(case.name, "bad", not_run="failed: StopIteration: ")
    assert rows["good"].rounds == 2


def test_a_missing_peer_is_reported(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    rows = by_contender(command.run_case(Case("LARS", "tiny-1"), CPU, 2, []))
    assert rows["timm"].not_run == NOT_INSTALLED


@pytest.mark.parametrize(
    ("seconds", "baseline_seconds", "rounds", "lost"),
    [(1, 0.1, 3, True), (1, 0.1, 2, False), (1, 0.9, 3, False), (0.01, 0.001, 3, False)],
)
def test_only_a_slow_peer_that_is_far_behind_stops_early(seconds, baseline_seconds, rounds, lost):
    peer, baseline = (Timing(*[[each] * (1 + rounds)] * 3) for each in (seconds, baseline_seconds))
    assert has_lost(peer, baseline) == lost


def interrupt_at(monkeypatch, name, error):
    def run_case(case, *arguments):
        if case.name == name:
            raise error
        return [Row(case.name, "fusedopt", median_ms=1.0)]

    monkeypatch.setattr(command, "run_case", run_case)


def test_a_run_that_is_cut_short_keeps_its_cases_and_resumes(tmp_path, monkeypatch):
    first, second = names = ["AdamW/tiny-1/fp32", "AdamW/tiny-500/fp32"]
    interrupt_at(monkeypatch, second, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        run_command(tmp_path, *names, "--commit", "abc1234")
    run = results.load(tmp_path / "cpu.json")
    assert (run.commit, list(run.by_case())) == ("abc1234", [first])

    interrupt_at(monkeypatch, first, AssertionError)
    assert list(run_command(tmp_path, *names, "--commit", "abc1234", "--resume").by_case()) == names


def test_a_peer_that_faults_is_left_out_of_a_new_process(tmp_path, monkeypatch):
    with monkeypatch.context() as broken:
        interrupt_at(broken, "Adam/lora/fp32", FaultError("torch fused"))
        broken.setattr(command, "is_usable", lambda device: False)
        broken.setattr(command.os, "execv", lambda program, words: sys.exit(" ".join(words)))
        with pytest.raises(SystemExit, match=r"-m benchmarks Adam/lora/fp32 .* --resume$"):
            run_command(tmp_path, "Adam/lora/fp32")

    rows = by_contender(run_command(tmp_path, "Adam/lora/fp32", "--resume").rows)
    assert "left the GPU unusable" in rows["torch fused"].not_run
    assert rows["fusedopt"].rounds == rows["torch foreach"].rounds == 2


def test_our_own_failure_fails_the_command_after_the_other_cases(tmp_path, monkeypatch):
    monkeypatch.setitem(OPTIONS, "Adan", dict(lr=-1))
    with pytest.raises(SystemExit, match="These cases failed: Adan/lora/fp32"):
        run_command(tmp_path, "Adan/lora/fp32", "AdamW/lora/fp32")
    assert list(results.load(tmp_path / "cpu.json").by_case()) == ["AdamW/lora/fp32"]


def test_a_failed_build_is_an_error_and_no_fallback_is_timed(tmp_path, monkeypatch):
    real = selection.availability
    monkeypatch.setattr(
        selection, "availability", lambda name, d: "not built" if name == "cpu" else real(name, d)
    )
    with pytest.raises(SystemExit, match="nothing is timed: not built"):
        run_command(tmp_path, "AdamW/lora/fp32")
    assert not list(tmp_path.iterdir())
    (row,) = command.run_case(Case("AdamW", "lora"), CPU, 2, WITHOUT_COMPILERS)
    assert "backend 'cpu' cannot run" in row.not_run


def test_a_run_records_an_instruction_set_that_only_fusedopt_is_held_to(monkeypatch):
    monkeypatch.setenv("FUSEDOPT_CPU_ISA", "portable")
    assert "(PORTABLE for fusedopt, " in results.new_run(CPU, "abc1234").hardware


def test_an_unknown_case_is_refused(tmp_path, capsys):
    with pytest.raises(SystemExit):
        run_command(tmp_path, "Adam/gpt3/*")
    assert "no case is Adam/gpt3/*" in capsys.readouterr().err


def test_the_tuning_sweep_names_constants_that_exist():
    header = (ROOT / "csrc/cuda/tuning.cuh").read_text()
    assert all(re.search(rf" {name} = \d", header) for name, *_ in tuning.COMPILED_VARIANTS)
    for _, path, value in tuning.LAUNCH_VARIANTS:
        assert pkgutil.resolve_name(f"fusedopt.backends.{path}") != value


def test_growth_is_measured_at_two_sizes(capsys):
    growth.main(["--device", "cpu", "--size", "2", "--rounds", "1"])
    header, _, *lines = capsys.readouterr().out.splitlines()
    assert "ms at n = 2 | ms at 20" in header
    cells = {title: figures for _, title, *figures, _ in (line.split("|") for line in lines)}
    assert [title.strip() for title in cells] == list(growth.WORK)
    # The result of `master_param` alone has four bytes for each element.
    assert float(next(own for title, own in cells.items() if "`master_param`" in title)[4]) >= 0.8


def test_the_error_on_recorded_gradients_weighs_each_matrix():
    def sgd(rate):
        return lambda params: torch.optim.SGD(
            [{"params": params[:1], "lr": rate}, {"params": params[1:]}], lr=1
        )

    grads = [torch.ones(5, 2, 2)] * 2
    assert real_gradients.errors(sgd(1), [sgd(1), sgd(2)], grads, [1, 3]) == [0, 0.5]


def test_every_8_bit_class_is_compared_on_recorded_gradients():
    imported("bitsandbytes")
    grads = torch.randn(3, 64, 64, generator=torch.Generator().manual_seed(0))
    _, _, *rows = real_gradients.table(real_gradients.Recording([grads] * 2, [1, 1], grads))
    shares = [float(cell.strip(" %")) for row in rows for cell in row.split("|") if "%" in cell]
    assert len(shares) == 6 * 4 + 1
    assert all(0 < share < 30 for share in shares)
