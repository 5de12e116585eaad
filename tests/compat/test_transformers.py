"""transformers' real Trainer, directly and through LMFlow's factory."""

import copy
import functools
import logging
import os

import pytest
import torch

import fusedopt
from fusedopt.compat import lmflow
from fusedopt.lang import Rule
from fusedopt.state import blocks
from tests.support.bits import assert_same_bits
from tests.support.cases import TYPICAL
from tests.support.environment import imported
from tests.support.models import weights
from tests.support.runs import Run, normal, resume, saved
from tests.support.targets import CPU
from tests.support.trainers import DATA, build_trainer, trained, use_optimizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:(torch|transformers|accelerate)")


@pytest.fixture
def new_trainer(tmp_path):
    return functools.partial(build_trainer, tmp_path)


def test_adamw_follows_the_trainers_own(new_trainer):
    settings = dict(adam_beta2=0.9, adam_epsilon=1e-4, warmup_steps=2)
    ours = trained(use_optimizer(new_trainer(**settings), "AdamW"))
    torch.testing.assert_close(ours, trained(new_trainer(**settings)), rtol=0, atol=3e-6)


def test_adafactor_is_set_up_as_the_trainers_own(new_trainer):
    ours = use_optimizer(new_trainer(), fusedopt.Adafactor).create_optimizer()
    theirs = new_trainer(optim="adafactor").create_optimizer()
    for own, other in zip(ours.param_groups, theirs.param_groups, strict=True):
        assert {**other, "params": None}.items() <= {**own, "params": None}.items()


@pytest.mark.parametrize("options", [{}, TYPICAL["Adafactor"]], ids=["relative", "momentum"])
def test_adafactor_agrees_with_transformers_and_takes_its_checkpoint(options):
    shapes = [(70, 300), (3, 4, 5), (2, 3, 1, 1), (9,), ()]
    ours, other = (Run(CPU, "Adafactor", normal(shapes, 0), **options) for _ in range(2))
    other.optimizer = imported("transformers").Adafactor(other.params, **options)
    resume(ours, saved(other.train([1])))
    for run in (ours, other):
        run.train(range(2, 12))
    torch.testing.assert_close(ours.params, other.params, rtol=0, atol=2e-6)
    schedule = imported("transformers.optimization").AdafactorSchedule
    rates = [float(*schedule(run.optimizer).get_lr()) for run in (ours, other)]
    assert rates[0] == pytest.approx(rates[1])


@pytest.mark.parametrize("name", ["FusedAdam", "Lamb", "AdamWScheduleFree", "Adafactor"])
def test_resumes_exactly(new_trainer, name, tmp_path):
    def build():
        trainer = new_trainer(dtype=torch.bfloat16, save_strategy="steps", save_steps=4)
        return use_optimizer(trainer, name, master_weights=True)

    unbroken = trained(build())
    assert_same_bits(
        trained(build(), resume_from_checkpoint=str(tmp_path / "checkpoint-4")), unbroken
    )


def test_a_schedule_free_checkpoint_holds_the_evaluation_weights(new_trainer, tmp_path):
    def build(steps, **settings):
        trainer = new_trainer(max_steps=steps, lr_scheduler_type="constant", **settings)
        return use_optimizer(trainer, "AdamWScheduleFree")

    trained(build(8, save_strategy="steps", save_steps=4))
    shorter = build(4)
    final = trained(shorter)
    assert_same_bits(weights(type(shorter.model).from_pretrained(tmp_path / "checkpoint-4")), final)
    shorter.optimizer.train()
    assert not torch.equal(weights(shorter.model), final)


def test_groups_keep_their_rates_under_a_cosine_with_a_floor(new_trainer):
    schedule = dict(lr_scheduler_type="cosine_with_min_lr", lr_scheduler_kwargs={"min_lr": 0.001})
    trainer, seen = new_trainer(warmup_steps=2, **schedule), []
    first, *others = trainer.model.parameters()
    use_optimizer(trainer, "Adan", [{"params": first, "lr": 0.05}, {"params": iter(others)}])

    class Watch(imported("transformers").TrainerCallback):
        def on_step_end(self, *args, optimizer, **kwargs):
            seen.append([group["lr"] for group in optimizer.param_groups])

    trainer.add_callback(Watch())
    trainer.train()
    assert [seen[i] for i in (0, 1, -1)] == [
        pytest.approx([0.05 * f, 0.01 * f]) for f in (0.5, 1, 0.1)
    ]
    assert [group["weight_decay"] for group in trainer.optimizer.param_groups] == [0.1, 0.1]


def test_nothing_is_silently_ignored(new_trainer):
    with pytest.raises(ValueError, match="SM3 has no weight decay"):
        use_optimizer(new_trainer(), "SM3")
    with pytest.raises(TypeError, match="learning_rate"):
        use_optimizer(new_trainer(), "AdamW", lr=0.1)


def test_a_rule_of_ones_own(new_trainer):
    class Descent(Rule):
        def update(self, x, o):
            x.param -= o.lr * (x.grad + o.weight_decay * x.param)

    own = use_optimizer(new_trainer(), fusedopt.RuleOptimizer, rule=Descent(), backend="reference")
    torch.testing.assert_close(trained(own), trained(use_optimizer(new_trainer(), "SGD")))


def lmflow_trainer(new_trainer, name, extra=None, **settings):
    kind = lmflow.create_customized_optimizer(imported("transformers").Trainer, None)
    trainer = new_trainer(kind, **settings)
    betas = dict(optim_beta1=0.8, optim_beta2=0.99, optim_beta3=0.9, optim_momentum=0.7)
    betas |= dict(optim_dummy_beta1=0.5, optim_dummy_beta2=0.6, optim_weight_decay=0.0)
    vars(trainer.args).update(betas, customized_optim=name, customized_optim_args=extra)
    return trainer


@pytest.mark.filterwarnings("ignore:as in LMFlow")
@pytest.mark.parametrize("name", lmflow.NAMES)
def test_lmflows_names(new_trainer, name):
    trainer = lmflow_trainer(new_trainer, name, max_steps=3, warmup_steps=1)
    before = weights(trainer.model)
    assert trained(trainer).isfinite().all()
    assert not torch.equal(weights(trainer.model), before)
    inner = trainer.optimizer.optimizer
    assert type(inner).__name__.lower().startswith(name.replace("_", ""))
    assert inner.defaults.get("momentum") or inner.defaults.get("betas", [0.8])[0] in (0.8, 0.5)
    decay = 0 if name in ("adam", "adadelta") else 0.1
    assert [group["weight_decay"] for group in inner.param_groups] == [decay, 0]


def test_lmflows_further_arguments(new_trainer):
    assert len(set(lmflow.NAMES)) == 19
    trainer = lmflow_trainer(
        new_trainer, "adabelief", "eps=1e-6, amsgrad=true, betas=(0.5, 0.6), master_weights=split"
    )
    optimizer = trainer.create_optimizer()
    assert dict(eps=1e-6, amsgrad=True, betas=(0.5, 0.6)).items() <= optimizer.defaults.items()
    assert optimizer.master_weights == "split"
    with pytest.raises(ValueError, match="adamw_schedule_free"):
        lmflow_trainer(new_trainer, "lion").create_optimizer()


@pytest.mark.parametrize(
    "text",
    [
        "eps",
        "eps=",
        "eps=1 amsgrad=true",
        "eps=1, eps=2",
        "eps=len('a')",
        "eps=1)(a=2",
        "**{}",
        "weight_decay=0.1",
    ],
)
def test_lmflows_malformed_arguments(text):
    with pytest.raises(ValueError, match="customized_optim_args"):
        lmflow.parse_options(text)


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


@pytest.mark.parametrize("limit", [0.1, 0.0])
def test_the_step_clips_and_the_norm_is_still_logged(new_trainer, monkeypatch, limit):
    settings = dict(max_grad_norm=limit, adam_epsilon=0.01)
    expected = trained(theirs := new_trainer(**settings))
    ours = use_optimizer(new_trainer(**settings), "AdamW")
    monkeypatch.delattr(torch.nn.utils, "clip_grad_norm_")
    monkeypatch.delattr(torch.nn.utils, "get_total_norm")
    torch.testing.assert_close(trained(ours), expected, rtol=0, atol=3e-6)
    assert logged(ours, "grad_norm") == pytest.approx(logged(theirs, "grad_norm"), rel=1e-4)
    assert len(logged(ours, "grad_norm")) == 8
    assert ours.optimizer.optimizer.grad_norm == logged(ours, "grad_norm")[-1]


CASES = ["own limit", "opted out", "some parameters", "FusedLAMB", "thawed", "subclass", "callback"]
CASES += ["later callback", "assigned limit"]


@pytest.mark.parametrize("case", [*CASES, "none of these"])
def test_the_trainer_keeps_clipping_where_the_result_would_differ(new_trainer, case):
    transformers = imported("transformers")

    class ReadsTheNorm(transformers.Trainer):
        def _clip_grad_norm(self, model):
            norm = super()._clip_grad_norm(model)
            assert norm.isfinite()
            return norm

    class ReadsTheGradients(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *args, **kwargs):
            pass

    class ReadsThemLater(transformers.TrainerCallback):
        def on_optimizer_step(self, *args, **kwargs):
            pass

    kind = ReadsTheNorm if case == "subclass" else transformers.Trainer
    trainer, norms = new_trainer(kind, max_grad_norm=0.1, max_steps=1), []
    params = list(trainer.model.parameters())
    options = {
        "own limit": dict(max_grad_norm=5.0),
        "opted out": dict(max_grad_norm=None),
        "some parameters": dict(groups=[{"params": params[1:]}]),
    }
    use_optimizer(trainer, case if case == "FusedLAMB" else "AdamW", **options.get(case, {}))
    params[0].requires_grad_(case != "thawed")
    trainer.create_optimizer().register_step_pre_hook(
        lambda *_: norms.append(torch.nn.utils.get_total_norm([p.grad for p in params]))
    )
    params[0].requires_grad_()
    if case.endswith("callback"):
        trainer.add_callback(ReadsTheGradients() if case == "callback" else ReadsThemLater())
    if case == "assigned limit":
        trainer.optimizer.max_grad_norm = 5.0
    trainer.train()
    assert (norms == [pytest.approx(0.1, rel=1e-4)]) == (case in CASES)


def test_the_trainers_limit_is_not_saved_as_the_optimizers(new_trainer):
    trained(trainer := use_optimizer(new_trainer(max_grad_norm=0.1, max_steps=1), "AdamW"))
    assert {g["max_grad_norm"] for g in trainer.optimizer.state_dict()["param_groups"]} == {None}
    assert {g["max_grad_norm"] for g in trainer.optimizer.param_groups} == {None}


def test_wrong_arguments_are_named(new_trainer):
    trainer = new_trainer()
    with pytest.raises(TypeError, match="one of fusedopt's classes"):
        use_optimizer(trainer, torch.optim.AdamW)
    with pytest.raises(TypeError, match="must be a dict"):
        use_optimizer(trainer, "AdamW", groups=trainer.model.parameters())
    trainer.model_init = lambda: new_trainer().model
    with pytest.raises(ValueError, match="model_init"):
        use_optimizer(trainer, "AdamW", groups=[{"params": trainer.model.parameters()}])


def test_a_checkpoint_without_the_fused_clip_resumes_with_it(new_trainer, tmp_path):
    settings = dict(max_grad_norm=0.1, adam_epsilon=0.01, save_strategy="steps", save_steps=4)
    unbroken = trained(use_optimizer(new_trainer(**settings), "AdamW", max_grad_norm=None))
    resumed = use_optimizer(new_trainer(**settings), "AdamW")
    found = trained(resumed, resume_from_checkpoint=str(tmp_path / "checkpoint-4"))
    torch.testing.assert_close(found, unbroken, rtol=0, atol=3e-6)


def test_the_schedule_waits_for_a_step_that_the_optimizer_skipped(new_trainer):
    trainer = use_optimizer(new_trainer(), "AdamW", skip_nonfinite=True)

    class Overflow(imported("transformers").TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
            if state.global_step in (2, 3):
                next(model.parameters()).grad.fill_(torch.inf)

    trainer.add_callback(Overflow())
    assert trained(trainer).isfinite().all()
    assert trainer.lr_scheduler.last_epoch == 6


def test_parameters_keep_their_names(new_trainer):
    trainer = use_optimizer(new_trainer(), "AdamW")
    named = {
        name: param
        for group in trainer.create_optimizer().param_groups
        for name, param in zip(group["param_names"], group["params"], strict=True)
    }
    assert named.keys() == dict(trainer.model.named_parameters()).keys()
    assert all(trainer.model.get_parameter(name) is param for name, param in named.items())


def test_8_bit_state_resumes_from_the_trainers_checkpoint(new_trainer, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "LEAST_NUMEL", 0)
    settings = dict(save_strategy="steps", save_steps=4)
    whole, resumed = (
        use_optimizer(new_trainer(**settings), "AdamW", state_dtype="8bit") for _ in range(2)
    )
    whole.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-4"))
    assert any("exp_avg_codes" in state for state in resumed.optimizer.state.values())
    assert_same_bits(weights(resumed.model), weights(whole.model))


@pytest.mark.filterwarnings("ignore:step_in_backward saves no memory")
@pytest.mark.parametrize("micro_batches", [1, 2])
def test_a_step_inside_backward_trains_alike_and_logs_the_norm(new_trainer, micro_batches):
    def run(inside):
        trainer = new_trainer(max_grad_norm=0, gradient_accumulation_steps=micro_batches)
        use_optimizer(trainer, "AdamW", step_in_backward=inside, max_tensor_grad_norm=0.1)
        found = []
        trainer.create_optimizer().register_step_pre_hook(
            lambda *_: found.append(any(p.grad is not None for p in trainer.model.parameters()))
        )
        result = trained(trainer)
        assert found == [not inside] * 8
        assert "backward" not in vars(trainer.accelerator)
        return result, [entry.get("grad_norm") for entry in trainer.state.log_history]

    (inside, norms), (after, expected) = run(True), run(False)
    assert_same_bits(inside, after)
    assert norms == expected


def test_a_step_inside_backward_refuses_the_trainers_clipping(new_trainer):
    with pytest.raises(RuntimeError, match=r"Trainer's max_grad_norm.*max_tensor_grad_norm"):
        use_optimizer(new_trainer(), "AdamW", step_in_backward=True)


def test_a_step_inside_backward_refuses_a_search_for_the_batch_size(new_trainer):
    trainer = new_trainer(max_grad_norm=0, auto_find_batch_size=True)
    with pytest.raises(RuntimeError, match=r"auto_find_batch_size.*Set a batch size"):
        use_optimizer(trainer, "AdamW", step_in_backward=True)


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        (dict(gradient_accumulation_steps=2), "Set gradient_accumulation_steps to 1"),
        (dict(torch_compile_backend="eager"), "Compile each block"),
    ],
)
def test_a_step_inside_backward_that_saves_nothing_says_so(
    new_trainer, arguments, remedy, monkeypatch
):
    # The Trainer passes its choice of compiler on through the environment.
    monkeypatch.setattr(os, "environ", dict(os.environ))
    trainer = new_trainer(max_grad_norm=0, max_steps=2, **arguments)
    use_optimizer(trainer, "AdamW", step_in_backward=True)
    with (
        pytest.warns(UserWarning, match="saves no memory") as caught,
        torch.compiler.set_stance("force_eager"),
    ):
        trainer.train()
    assert [remedy in str(each.message) for each in caught if "saves no" in str(each.message)] == [
        True
    ]


def test_sophia_is_refused(new_trainer):
    with pytest.raises(ValueError, match="never calls SophiaG's update_hessian"):
        use_optimizer(new_trainer(), "SophiaG")


def test_muon_leaves_out_the_decay_that_a_subclass_exempts(new_trainer):
    exempt = {"transformer.wte.weight", "transformer.h.0.mlp.c_fc.weight"}

    class Exempting(imported("transformers").Trainer):
        def get_decay_parameter_names(self, model):
            return [name for name in super().get_decay_parameter_names(model) if name not in exempt]

    def options(kind):
        groups = use_optimizer(new_trainer(kind), "Muon").create_optimizer().param_groups
        return {n: (g["use_muon"], g["weight_decay"]) for g in groups for n in g["param_names"]}

    usual = options(None)
    assert {usual[name] for name in exempt} == {(False, 0.1), (True, 0.1)}
    assert options(Exempting) == usual | {name: (usual[name][0], 0) for name in exempt}


def test_a_checkpoint_that_a_later_callback_asks_for_holds_the_average(new_trainer, tmp_path):
    class SavesLate(imported("transformers").TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_save = state.global_step == 4

    def build(steps):
        trainer = new_trainer(max_steps=steps, lr_scheduler_type="constant")
        return use_optimizer(trainer, "AdamWScheduleFree")

    (trainer := build(6)).add_callback(SavesLate())
    trained(trainer)
    saved_model = type(trainer.model).from_pretrained(tmp_path / "checkpoint-4")
    assert_same_bits(weights(saved_model), trained(build(4)))


@pytest.mark.parametrize("inside_backward", [False, True])
def test_the_log_names_the_gradient_behind_a_skipped_step(
    new_trainer, inside_backward, caplog, monkeypatch
):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    trainer = new_trainer(max_steps=4, max_grad_norm=0, optim_args="skip_nonfinite=true")
    use_optimizer(trainer, step_in_backward=inside_backward)
    for name in ("transformer.wpe.weight", "transformer.h.0.ln_2.weight"):
        spoil = lambda grad: grad / 0 if trainer.state.global_step == 2 else grad  # noqa: E731
        trainer.model.get_parameter(name).register_hook(spoil)
    assert trained(trainer).isfinite().all()
    cause = "the gradient of transformer.h.0.ln_2.weight was infinite or NaN (2 gradients in all)"
    entries = [entry for entry in trainer.state.log_history if "skipped_because" in entry]
    assert entries == [{"step": 3, "skipped_because": cause}]
    assert f"step 3, because {cause}" in caplog.text


def test_the_log_names_the_largest_gradient_of_a_spike(new_trainer):
    trainer = use_optimizer(new_trainer(max_steps=2), skip_spikes=6.0)
    trainer.create_optimizer()._history.restore(0, [1.0 + n for n in range(64)])
    weight = trainer.model.get_parameter("transformer.wpe.weight")
    weight.register_hook(lambda grad: grad * 1e6 if trainer.state.global_step else grad)
    trainer.train()
    (cause,) = logged(trainer, "skipped_because")
    assert "spiked. The largest was that of transformer.wpe.weight" in cause


def test_accelerates_wrapper_hides_nothing(new_trainer):
    trained(trainer := use_optimizer(new_trainer(max_steps=1), "AdamW"))
    wrapper, inner = trainer.optimizer, trainer.optimizer.optimizer
    assert wrapper.grad_norm == inner.grad_norm > 0
    assert wrapper.state_bytes() == inner.state_bytes()
    wrapper.skip_nonfinite, wrapper.max_grad_norm, wrapper.note = True, None, "the script's own"
    assert (inner.skip_nonfinite, inner.param_groups[0]["max_grad_norm"]) == (True, None)
    assert not hasattr(inner, "note")
    before, wrapper.param_groups[0]["lr"] = weights(trainer.model), 0.1
    with wrapper.step_in_backward():
        trainer.model(**{key: row[None] for key, row in DATA[0].items()}).loss.backward()
    assert trainer.model.lm_head.weight.grad is None
    assert not torch.equal(weights(trainer.model), before)
    other = trainer.accelerator.prepare(torch.optim.SGD(trainer.model.parameters()))
    assert not hasattr(other, "grad_norm")


@pytest.mark.parametrize("second", [torch.optim.SGD, fusedopt.SGD])
def test_a_second_optimizer_is_clipped_for_too(new_trainer, second):
    settings = dict(max_steps=1, max_grad_norm=0.01, lr_scheduler_type="constant")
    before = trained(trainer := use_optimizer(new_trainer(**settings), "AdamW"))
    trainer.optimizer = second(trainer.model.parameters(), lr=1.0)
    assert (trained(trainer) - before).norm() == pytest.approx(0.01, rel=1e-3)
    assert 0.01 < logged(trainer, "grad_norm")[-1] < 100


def test_a_nan_that_the_trainers_clipping_has_spread_blames_no_gradient(new_trainer):
    trainer = use_optimizer(new_trainer(max_steps=1), skip_nonfinite=True, max_grad_norm=None)
    trainer.model.transformer.wpe.weight.register_hook(lambda grad: grad * torch.nan)
    trainer.train()
    assert "own clipping has spread it" in logged(trainer, "skipped_because")[0]


def test_a_trainer_that_would_ignore_the_request_is_refused(new_trainer):
    class BuildsItsOwn(imported("transformers").Trainer):
        def create_optimizer(self, model=None):
            self.optimizer = torch.optim.SGD(self.model.parameters())
            return self.optimizer

    with pytest.raises(RuntimeError, match="use_optimizer has had no effect"):
        use_optimizer(new_trainer(BuildsItsOwn), "AdamW").train()
    (trainer := new_trainer()).optimizer_cls_and_kwargs = torch.optim.SGD, {}
    with pytest.raises(ValueError, match="follows optimizer_cls_and_kwargs"):
        use_optimizer(trainer)


def test_a_copy_of_the_trainer_trains_and_saves_by_itself(new_trainer, tmp_path):
    trainer = use_optimizer(new_trainer(max_steps=2), "AdamWScheduleFree")
    twin, untrained = copy.deepcopy(trainer), weights(trainer.model)
    twin.args.learning_rate = 0.05
    twin.train()
    assert twin.optimizer.defaults["lr"] == 0.05
    assert_same_bits(weights(trainer.model), untrained)
    twin.save_model(tmp_path / "twin")
    assert_same_bits(
        weights(type(twin.model).from_pretrained(tmp_path / "twin")), weights(twin.model)
    )
