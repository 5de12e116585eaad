"""Fine-tune the pretrained distilgpt2 in bf16 through transformers' Trainer.

Beside it runs the Trainer's own AdamW, in fp32 and in bf16. With --storage, it compares fp32 state
with 8-bit state instead. Needs transformers and accelerate, and downloads the model.
"""

from __future__ import annotations

import argparse
import tempfile
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from fusedopt.compat.transformers import use_optimizer

MODEL, CONTEXT = "distilbert/distilgpt2", 64
RUNS = {
    "torch, fp32": (torch.float32, None),
    "fusedopt, bf16": (torch.bfloat16, "AdamW"),
    "torch, bf16": (torch.bfloat16, None),
}
STORAGE: dict[str, dict[str, Any]] = {
    "fp32 state, masters": {},
    "8-bit state, masters": dict(state_dtype="8bit"),
    "8-bit state, stochastic weights": dict(state_dtype="8bit", master_weights=False),
}


def new_trainer(dtype: torch.dtype, steps: int, folder: str, held_out: int = 0) -> Any:
    """The last `held_out` windows of the text are kept for evaluation."""
    tokens = AutoTokenizer.from_pretrained(MODEL)(
        "\n".join(topics.values()), verbose=False
    ).input_ids
    windows = torch.tensor(tokens).unfold(0, CONTEXT, CONTEXT)
    # Without dropout, so that the runs differ in their arithmetic alone.
    model = AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=dtype, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0
    )
    args = TrainingArguments(
        folder,
        max_steps=steps,
        per_device_train_batch_size=4,
        learning_rate=5e-5,
        weight_decay=0.01,
        warmup_steps=steps // 10,
        lr_scheduler_type="cosine_with_min_lr",
        lr_scheduler_kwargs={"min_lr_rate": 0.1},
        logging_steps=10,
        save_strategy="no",
        report_to=[],
        dataloader_pin_memory=torch.cuda.is_available(),
    )
    data, end = [dict(input_ids=w, labels=w) for w in windows], len(windows) - held_out
    return Trainer(model, args, train_dataset=data[:end], eval_dataset=data[end:])


def losses(dtype: torch.dtype, optimizer: str | None, steps: int, folder: str) -> dict[int, float]:
    """The mean training loss of every ten steps."""
    trainer = new_trainer(dtype, steps, folder)
    if optimizer:
        use_optimizer(trainer, optimizer)
    trainer.train()
    return {entry["step"]: entry["loss"] for entry in trainer.state.log_history if "loss" in entry}


def compare_storage(steps: int, folder: str) -> None:
    lines = [
        "| Storage | State, MB | Training loss | Held-out loss, before and after |",
        "|---" * 4 + "|",
    ]
    for title, options in STORAGE.items():
        trainer = new_trainer(torch.bfloat16, steps, folder, held_out=64)
        use_optimizer(trainer, "AdamW", **options)
        before, training = trainer.evaluate()["eval_loss"], trainer.train().training_loss
        megabytes = trainer.optimizer.state_bytes() / 1e6
        held_out = f"{before:.3f}, {trainer.evaluate()['eval_loss']:.3f}"
        lines.append(f"| {title} | {megabytes:.0f} | {training:.3f} | {held_out} |")
    print(*lines, sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--storage", action="store_true", help="compare fp32 and 8-bit state")
    arguments = parser.parse_args()
    steps = arguments.steps
    with tempfile.TemporaryDirectory() as folder:
        if arguments.storage:
            compare_storage(steps, folder)
            return
        curves = [losses(*run, steps, folder) for run in RUNS.values()]
    print(f"| Step | {' | '.join(RUNS)} |\n{'|---' * (1 + len(RUNS))}|")
    for step in curves[0]:
        print(f"| {step} | {' | '.join(f'{curve[step]:.3f}' for curve in curves)} |")


if __name__ == "__main__":
    main()
