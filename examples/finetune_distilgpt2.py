"""Fine-tune the pretrained distilgpt2 in bf16 through transformers' Trainer.

Beside it runs the Trainer's own AdamW, in fp32 and in bf16. Needs transformers and accelerate, and
downloads the model.
"""

from __future__ import annotations

import argparse
import tempfile
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from fusedopt.compat.transformers import use_optimizer

MODEL, CONTEXT = "distilbert/distilgpt2", 64
RUNS = {
    "torch, fp32": (torch.float32, None),
    "fusedopt, bf16": (torch.bfloat16, "AdamW"),
    "torch, bf16": (torch.bfloat16, None),
}


def losses(dtype: torch.dtype, optimizer: str | None, steps: int, folder: str) -> dict[int, float]:
    """The mean training loss of every ten steps."""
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
    trainer = Trainer(model, args, train_dataset=[dict(input_ids=w, labels=w) for w in windows])
    if optimizer:
        use_optimizer(trainer, optimizer)
    trainer.train()
    return {entry["step"]: entry["loss"] for entry in trainer.state.log_history if "loss" in entry}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as folder:
        curves = [losses(*run, steps, folder) for run in RUNS.values()]
    print(f"| Step | {' | '.join(RUNS)} |\n{'|---' * (1 + len(RUNS))}|")
    for step in curves[0]:
        print(f"| {step} | {' | '.join(f'{curve[step]:.3f}' for curve in curves)} |")


if __name__ == "__main__":
    main()
