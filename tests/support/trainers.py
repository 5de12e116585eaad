"""A real Trainer around a tiny GPT-2."""

import torch

from tests.support.environment import imported
from tests.support.models import weights

TEXT = torch.tensor(list(b"the quick brown fox jumps over the lazy dog, " * 9))
DATA = [dict(input_ids=window, labels=window) for window in TEXT.unfold(0, 12, 5)]


def build_trainer(folder, kind=None, dtype=torch.float32, width=16, **arguments):
    """At a `width` of 64, the matrices are large enough for 8-bit state."""
    transformers = imported("transformers")
    torch.manual_seed(0)
    sizes = dict(vocab_size=128, n_positions=12, n_embd=width, n_layer=1, n_head=2)
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    settings = dict(max_steps=8, learning_rate=0.01, weight_decay=0.1, save_strategy="no")
    quiet = dict(use_cpu=True, report_to=[], disable_tqdm=True, logging_steps=1)
    args = transformers.TrainingArguments(folder, **{**settings, **quiet, **arguments})
    model = transformers.GPT2LMHeadModel(config).to(dtype)
    return (kind or transformers.Trainer)(model, args, train_dataset=DATA)


def use_optimizer(trainer, *args, **options):
    imported("fusedopt.compat.transformers").use_optimizer(trainer, *args, **options)
    return trainer


def trained(trainer, **how):
    # Dropout must not depend on what has run since the Trainer was built.
    torch.manual_seed(0)
    trainer.train(**how)
    return weights(trainer.model)


def in_eight_bits(trainer):
    """The names of the parameters whose state has codes, be they ours or another library's."""

    def has_codes(value):
        is_bytes = getattr(value, "dtype", None) == torch.uint8 and value.numel() > 1
        return is_bytes or hasattr(value, "codes")

    states = {
        name: trainer.optimizer.state.get(p, {}) for name, p in trainer.model.named_parameters()
    }
    return [name for name, state in states.items() if any(map(has_codes, state.values()))]
