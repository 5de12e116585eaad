"""The Trainer evaluates and saves the average of the weights, and resumes from the trained ones."""

import pytest
import torch

import fusedopt
from tests.support.bits import assert_same_bits
from tests.support.environment import imported
from tests.support.models import weights
from tests.support.trainers import DATA, build_trainer, trained, use_optimizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:(torch|transformers|accelerate|peft)")

EVERY_4 = dict(save_strategy="steps", save_steps=4, eval_steps=4)


def averaging(folder, kind="AdamW", with_lora=False, **arguments):
    trainer = build_trainer(folder, optim_args="ema_decay=0.8", **EVERY_4, **arguments)
    if with_lora:
        peft = imported("peft")
        model = peft.get_peft_model(trainer.model, peft.LoraConfig(target_modules=["c_attn"]))
        trainer = type(trainer)(model, trainer.args, train_dataset=DATA)
    trainer.args.eval_strategy, trainer.eval_dataset = "steps", DATA[:8]
    return use_optimizer(trainer, kind)


def losses(trainer):
    return [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]


def saved_weights(trainer, *path):
    return weights(type(trainer.model).from_pretrained("/".join([trainer.args.output_dir, *path])))


@pytest.mark.parametrize("kind", ["AdamW", "AdamWScheduleFree"])
def test_it_evaluates_saves_and_ends_with_the_average(kind, tmp_path):
    final = trained(trainer := averaging(tmp_path, kind))
    averages = [trainer.optimizer.ema_param(p).flatten() for p in trainer.model.parameters()]
    assert_same_bits(final, torch.cat(averages))
    assert_same_bits(saved_weights(trainer, "checkpoint-8/ema/model"), final)
    assert not torch.equal(saved_weights(trainer, "checkpoint-8"), final)
    assert losses(trainer)[1] == trainer.evaluate()["eval_loss"]


@pytest.mark.parametrize("with_lora", [False, True])
def test_it_resumes_bit_for_bit(with_lora, tmp_path):
    expected = trained(averaging(tmp_path / "whole", "Prodigy", with_lora, learning_rate=100.0))
    resumed = averaging(tmp_path / "resumed", "Prodigy", with_lora, learning_rate=100.0)
    checkpoint = str(tmp_path / "whole" / "checkpoint-4")
    assert_same_bits(trained(resumed, resume_from_checkpoint=checkpoint), expected)


def test_the_best_model_is_the_best_average(tmp_path):
    trainer = averaging(tmp_path, metric_for_best_model="loss", greater_is_better=True)
    trainer.args.load_best_model_at_end = True
    assert_same_bits(trained(trainer), saved_weights(trainer, "checkpoint-4/ema/model"))
    assert trainer.state.best_model_checkpoint.endswith("checkpoint-4")


def test_a_schedule_free_optimizer_of_your_own_takes_the_callback(tmp_path):
    trainer = build_trainer(tmp_path, **EVERY_4)
    trainer.optimizer = optimizer = fusedopt.AdamWScheduleFree(trainer.model.parameters())
    trainer.add_callback(imported("fusedopt.compat.transformers").EvaluationWeights())
    trainer.train()
    assert not optimizer.param_groups[0]["train_mode"]
    assert not torch.load(tmp_path / "checkpoint-4/optimizer.pt")["param_groups"][0]["train_mode"]


def test_earlier_callbacks_find_the_average(tmp_path):
    seen = []

    class Uploader(imported("transformers").TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            assert (tmp_path / f"checkpoint-{state.global_step}/ema/model").is_dir()

        def on_train_end(self, args, state, control, model, **kwargs):
            seen.append(weights(model))

    trainer = build_trainer(tmp_path, **EVERY_4)
    trainer.add_callback(Uploader())
    assert_same_bits(trained(use_optimizer(trainer, "AdamW", ema_decay=0.8)), *seen)


def test_prodigy_refuses_a_rate_that_is_meant_for_adamw(tmp_path):
    with pytest.raises(ValueError, match="Set that to 1"):
        use_optimizer(build_trainer(tmp_path, learning_rate=5e-5), "Prodigy")
