"""The runs that tests/data/4472e4d holds in every stored form, and the program that recorded them.

This file uses only fusedopt's public names, so that it runs against any commit:
python -m tests.support.stored_runs FOLDER
"""

import pickle
import pkgutil
import sys
from pathlib import Path

import torch
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict

from tests.support.release import digest, parameters, values

_GUARDED = dict(max_grad_norm=5.0, max_tensor_grad_norm=3.0, skip_spikes=6.0, rounding_seed=5)
_NO_MASTERS = dict(master_weights=False, stochastic_rounding=True)
#: By its title, each run's class and options. All weights are bf16.
RUNS = {
    "guarded": ("AdamW", _GUARDED),
    "split": ("AdamW", dict(master_weights="split", amsgrad=True, maximize=True)),
    "8-bit": ("AdamW", dict(state_dtype="8bit", **_NO_MASTERS)),
    "bf16 state": ("Lion", dict(state_dtype=torch.bfloat16, **_NO_MASTERS)),
    "to nearest": ("FusedAdam", dict(stochastic_rounding=False)),
    "Muon": ("Muon", dict(use_muon=None, ns_steps=0)),
    "RMSprop": ("RMSprop", dict(momentum=0.9, centered=True)),
    "AdEMAMix": ("AdEMAMix", {}),
    "StableAdamW": ("StableAdamW", dict(lr=1e-3)),
    "bitsandbytes": ("compat.bitsandbytes.AdamW8bit", {}),
    "TransformerEngine": ("compat.transformer_engine.FusedAdam", dict(master_weights=True)),
}
#: The runs that torch.distributed.checkpoint saved too, in both of its forms.
SHARDED = ["guarded", "split", "8-bit"]
FORMS = {
    "nested": StateDictOptions(),
    "flattened": StateDictOptions(flatten_optimizer_state_dict=True),
}


def build(title, **others):
    """A model and its optimizer. Only a run with 8-bit state needs a matrix of 4,096 elements."""
    shapes = [(64, 64) if title in ("8-bit", "bitsandbytes") else (5, 7), (3,)]
    model = torch.nn.ParameterList(values(s, 100 + i).bfloat16() for i, s in enumerate(shapes))
    name, options = RUNS[title]
    groups = [{"params": [param]} for param in model]
    return model, pkgutil.resolve_name(f"fusedopt.{name}")(groups, **options | others)


def train(optimizer, steps):
    for step in steps:
        for i, param in enumerate(parameters(optimizer)):
            param.grad = values(param.shape, 10 * step + i).bfloat16()
        optimizer.step()
    optimizer.zero_grad()
    return optimizer


def record(folder):
    folder.mkdir()
    saved, sharded = {}, {}
    for title in RUNS:
        model, optimizer = build(title)
        train(optimizer, [1, 2])
        forms = {"weights": model.state_dict(), "optimizer": optimizer.state_dict()}
        for form, options in FORMS.items() if title in SHARDED else ():
            forms[form] = get_optimizer_state_dict(model, optimizer, options=options)
        forms = pickle.loads(pickle.dumps(forms))
        sharded |= {f"{title} {form}": forms.pop(form) for form in FORMS if form in forms}
        saved[title] = forms | {"pickled": pickle.dumps(optimizer)}
        saved[title]["two steps later"] = digest(train(optimizer, [3, 4]))
    torch.save(saved, folder / "checkpoints.pt", pickle_protocol=4)
    checkpoint.save(sharded, checkpoint_id=folder / "distributed", no_dist=True)


if __name__ == "__main__":
    record(Path(sys.argv[1]))
