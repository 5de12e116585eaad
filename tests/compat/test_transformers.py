"""transformers' real Trainer, directly and through LMFlow's factory."""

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

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:(torch|transformers|accelerate)")

TEXT = torch.tensor(list(b"the quick brown fox jumps over the lazy dog, " * 9))
DATA = [dict(input_ids=window, labels=window) for window in TEXT.unfold(0, 12, 5)]


@pytest.fixture
def new_trainer(tmp_path):
    transformers = imported("transformers")

    def build(kind=transformers.Trainer, dtype=torch.float32, **arguments):
        torch.manual_seed(0)
        config = transformers.GPT2Config(
            vocab_size=128,
            n_positions=12,
            n_embd=16,
            n_layer=1,
            n_head=2,
            bos_token_id=0,
            eos_token_id=0,
        )
        settings = dict(max_steps=8, learning_rate=0.01, weight_decay=0.1, save_strategy="no")
        quiet = dict(use_cpu=True, report_to=[], disable_tqdm=True, logging_steps=1)
        args = transformers.TrainingArguments(tmp_path, **{**settings, **quiet, **arguments})
        return kind(transformers.GPT2LMHeadModel(config).to(dtype), args, train_dataset=DATA)

    return build


def use_optimizer(trainer, *args, **options):
    imported("fusedopt.compat.transformers").use_optimizer(trainer, *args, **options)
    return trainer


def trained(trainer, **how):
    trainer.train(**how)
    return weights(trainer.model)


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

    build(8, save_strategy="steps", save_steps=4).train()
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
    if case == "callback":
        trainer.add_callback(ReadsTheGradients())
    trainer.train()
    assert (norms == [pytest.approx(0.1, rel=1e-4)]) == (case in CASES)
    assert (trainer.optimizer.param_groups[0]["max_grad_norm"] != 0.1) == (case in CASES)


def test_the_trainers_limit_is_not_saved_as_the_optimizers(new_trainer):
    trained(trainer := use_optimizer(new_trainer(max_grad_norm=0.1, max_steps=1), "AdamW"))
    assert {g["max_grad_norm"] for g in trainer.optimizer.state_dict()["param_groups"]} == {None}
    assert {g["max_grad_norm"] for g in trainer.optimizer.param_groups} == {0.1}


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
