"""Each library's way of taking the same step."""

from __future__ import annotations

import importlib.util
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks import chains
from benchmarks.cases import (
    CLIPPING,
    EIGHT_BIT,
    FORMATS,
    LARGE,
    MAX_GRAD_NORM,
    OPTIONS,
    OUR_KEYWORDS,
    Case,
)
from benchmarks.contender import Builder, Contender, NotInstalledError
from benchmarks.models import THIN
from benchmarks.users_rule import CautiousAdamW


def _torchs(name: str, *ways: str) -> dict[str, Any]:
    options = {"loop": {"foreach": False}, "foreach": {"foreach": True}, "fused": {"fused": True}}
    return {f"torch {way}": (f"torch.optim.{name}", options[way]) for way in ways}


def _packaged(*paths: str, **more: Any) -> dict[str, Any]:
    return {path.split(".")[0]: (path, more) for path in paths}


#: For each optimizer but Adam and AdamW: by label, a class and its further arguments.
_UPSTREAMS: dict[str, dict[str, Any]] = {
    # timm's Lamb clips unless told not to.
    "Lamb": _packaged("timm.optim.Lamb", max_grad_norm=None),
    "Adan": _packaged("timm.optim.Adan"),
    "LARS": _packaged("timm.optim.Lars"),
    **{name: _torchs(name, "foreach", "fused") for name in ("SGD", "Adagrad")},
    **{name: _torchs(name, "loop", "foreach") for name in ("Adadelta", "Adamax", "NAdam", "RAdam")},
    "AdaBelief": _packaged("adabelief_pytorch.AdaBelief", print_change_log=False)
    | _packaged("timm.optim.AdaBelief"),
    "AdaBound": _packaged("torch_optimizer.AdaBound"),
    "Yogi": _packaged("torch_optimizer.Yogi"),
    # Its authors publish no package. Between updates of the Hessian, this takes the same step.
    "SophiaG": _packaged("pytorch_optimizer.SophiaH", update_period=10**9),
    "MADGRAD": _packaged("madgrad.MADGRAD", "timm.optim.MADGRAD"),
    "AdamWScheduleFree": _packaged("schedulefree.AdamWScheduleFree"),
    "SGDScheduleFree": _packaged("schedulefree.SGDScheduleFree"),
    "RAdamScheduleFree": _packaged("schedulefree.RAdamScheduleFree"),
    "Prodigy": _packaged("prodigyopt.Prodigy"),
    "CAME": _packaged("came_pytorch.CAME"),
    "NovoGrad": _packaged("torch_optimizer.NovoGrad", "timm.optim.NvNovoGrad"),
    "AdamP": _packaged("adamp.AdamP", "timm.optim.AdamP"),
    "SGDP": _packaged("adamp.SGDP", "timm.optim.SGDP"),
    "Lion": _packaged("timm.optim.Lion", "optimi.Lion", "bitsandbytes.optim.Lion32bit"),
    "RMSprop": _torchs("RMSprop", "loop", "foreach"),
    # Its authors publish no package.
    "AdEMAMix": _packaged("pytorch_optimizer.AdEMAMix", "bitsandbytes.optim.AdEMAMix32bit"),
    "StableAdamW": _packaged("optimi.StableAdamW"),
    "Muon": _packaged("torch.optim.Muon"),
    # pytorch-optimizer's takes only groups, so the comparison is with the algorithm it extends.
    "NorMuon": _packaged("torch.optim.Muon"),
    "SM3": _packaged("pytorch_optimizer.SM3"),
    "Adafactor": _packaged(
        "transformers.Adafactor", "timm.optim.Adafactor", "torch.optim.Adafactor"
    ),
}


#: The distributions whose versions a run records.
PACKAGES = ["torch", "triton", "apex", "transformer_engine", "deepspeed", "bitsandbytes", "torchao"]
PACKAGES += sorted(
    {path.split(".")[0] for each in _UPSTREAMS.values() for path, _ in each.values()} - {"torch"}
)

_APEX_ADAM = "apex.optimizers.FusedAdam"
_TE_ADAM = "transformer_engine.pytorch.optimizers.FusedAdam"

Entries = Iterator[tuple[str, Builder]]


def native_backend(device: torch.device) -> str:
    """The back end behind the label "fusedopt". "auto" could quietly time a fallback instead."""
    return "triton" if device.type == "cuda" and torch.version.hip else device.type


def contenders(case: Case, device: torch.device) -> Entries:
    """Every way to take the case's step, by label. A label's first word is its library.

    fusedopt's own kernels come first, and the others' times are divided by their time.
    """
    native = native_backend(device)
    backends = {"fusedopt": native}
    if device.type == "cuda":
        backends["fusedopt triton"] = "triton"
    for label, backend in backends.items():
        yield label, ours(case, backend)
        if case.model in THIN:
            yield f"{label} square", partial(_on_a_square, ours(case, backend))
    if case.optimizer == "Muon":
        yield "fusedopt gram", ours(case, native, ns_gram=True)
    # On a CPU without bf16 instructions, torch's Muon takes over ten minutes for this step.
    if (case.model, device.type) == ("gpt2-matrices", "cpu"):
        return
    if case.condition == "in-backward":
        yield (
            "fusedopt in backward",
            lambda params: ours(case, native)(params)._replace(in_backward=True),
        )
        return
    if case.condition == "averaged":
        yield "fusedopt with the average", ours(case, native, ema_decay=0.999)
        return
    if case.condition in ("clipped", "mixed") and case.model == "gpt2":
        yield "fusedopt track_norms", ours(case, native, track_norms=True)
    if case.condition in CLIPPING and case.dtype(device) == torch.bfloat16:
        # Split masters move fewer bytes than whole ones, as TransformerEngine's remainders do.
        yield "fusedopt split", ours(case, native, master_weights="split")
    if case.condition == "formats":
        yield from _formats(case, native)
    elif case.optimizer not in ("Adam", "AdamW"):
        yield from _upstreams(case, device)
    elif case.condition in EIGHT_BIT:
        yield from _eight_bit_adamws(case, device)
    elif case.condition in CLIPPING:
        yield from _clipping_adamws(case, device)
    else:
        yield from _adams(case, device)


def ours(case: Case, backend: str, **more: Any) -> Builder:
    keywords = OUR_KEYWORDS.get(case.condition, {}) | more
    name = "FusedAdam" if case.condition == "FusedAdam" else case.optimizer
    return _library(case, f"fusedopt.{name}", backend=backend, **keywords)


def _upstreams(case: Case, device: torch.device) -> Entries:
    clip = {"max_grad_norm": MAX_GRAD_NORM} if case.condition in CLIPPING else {}
    for label, (path, more) in _UPSTREAMS[case.optimizer].items():
        yield label, _library(case, path, **more | clip)
    if case.optimizer == "Lamb" and device.type == "cuda":
        # apex computes the gradients' norm even if it is told never to clip.
        never = {"max_grad_norm": math.inf}
        yield "apex", _library(case, "apex.optimizers.FusedLAMB", **clip or never)


def _adams(case: Case, device: torch.device) -> Entries:
    torchs = partial(_library, case, f"torch.optim.{case.optimizer}")
    if case.condition == "compiled":
        yield "torch compiled", partial(_compiled, torchs())
        return
    yield "torch fused", torchs(fused=True)
    # In the cases that are left out, it would take seconds for a step.
    if case.model != "tiny-20000" and (device.type == "cuda" or case.numel <= LARGE):
        yield "torch foreach", torchs(foreach=True)
    if case.condition == "dtensor":
        return
    decoupled = case.optimizer == "AdamW"
    if device.type != "cuda":
        path = "deepspeed.ops.adam.DeepSpeedCPUAdam"
        yield "DeepSpeed", _library(case, path, adamw_mode=decoupled)
        return
    on_gpu = partial(_library, case, adam_w_mode=decoupled)
    yield "DeepSpeed", on_gpu("deepspeed.ops.adam.FusedAdam")
    dtype = case.dtype(device)
    yield "TransformerEngine", on_gpu(_TE_ADAM, exp_avg_dtype=dtype, exp_avg_sq_dtype=dtype)
    # apex's moments are always fp32, so it cannot take the all-bf16 step.
    if dtype == torch.float32:
        yield "apex", on_gpu(_APEX_ADAM)


def _eight_bit_adamws(case: Case, device: torch.device) -> Entries:
    """torch has no 8-bit state, so its step is the one that a user would give up: all in fp32."""
    torchs = _library(case, "torch.optim.AdamW", fused=True)
    yield "torch fused fp32", partial(_on_copies, torch.float32, torchs)
    yield "bitsandbytes", _library(case, "bitsandbytes.optim.AdamW8bit")
    rounding = {"bf16_stochastic_round": case.dtype(device) == torch.bfloat16}
    yield "torchao compiled", _library(case, "torchao.optim.AdamW8bit", **rounding)


def _formats(case: Case, backend: str) -> Entries:
    """Our step in each storage format, and a user's rule, against torch's step in fp32."""
    yield "torch fused", _library(case, "torch.optim.AdamW", fused=True)
    for title, (dtype, keywords) in FORMATS.items():
        yield f"fusedopt {title}", partial(_on_copies, dtype, ours(case, backend, **keywords))
    more = dict(rule=CautiousAdamW(), betas=(0.9, 0.999), eps=1e-8, backend=backend)
    yield "fusedopt fp32, a user's cautious AdamW", _library(case, "fusedopt.RuleOptimizer", **more)


def _on_copies(dtype: torch.dtype, build: Builder, params: list[Tensor]) -> Contender:
    copies: list[Tensor] = [torch.nn.Parameter(param.detach().to(dtype)) for param in params]
    for copy, param in zip(copies, params, strict=True):
        assert param.grad is not None
        copy.grad = param.grad.to(dtype)
    return build(copies)


def _clipping_adamws(case: Case, device: torch.device) -> Entries:
    """Each library clips in a pass of its own ("chain"), and also inside its Adam kernel."""
    dtype = case.dtype(device)
    masters = dtype != torch.float32

    fused = _library(case, "torch.optim.AdamW", fused=True)
    yield "torch chain", chains.chain(fused, chains.torch_clip, masters)
    yield "torch grad_scale", chains.chain(fused, chains.torch_grad_scale, masters)
    if masters:
        yield "torch compiled", partial(_build, "benchmarks.chains.CompiledAdamW", OPTIONS["AdamW"])
    if device.type != "cuda":
        return

    # apex accepts master_weights=True with bf16 weights too, but then never uses the masters. So
    # for bf16 the chain keeps them, as it does for torch.
    own = dtype == torch.float16
    apex = partial(_library, case, _APEX_ADAM, master_weights=own)
    by_hand = masters and not own
    yield "apex chain", chains.chain(apex(capturable=own), chains.apex_clip, by_hand)
    yield "apex grad_scaler", chains.chain(apex(capturable=True), chains.apex_scaler, by_hand)

    te = partial(_library, case, _TE_ADAM, master_weights=masters)
    yield "TransformerEngine chain", chains.chain(te(), chains.te_clip)
    yield "TransformerEngine grad_scaler", chains.chain(te(capturable=True), chains.te_scaler)
    if dtype == torch.bfloat16:
        remainders = te(store_param_remainders=True)
        yield "TransformerEngine remainders", chains.chain(remainders, chains.te_clip)


def _library(case: Case, path: str, **more: Any) -> Builder:
    return partial(_build, path, OPTIONS[case.optimizer] | more)


def _build(path: str, options: dict[str, Any], params: list[Tensor]) -> Contender:
    if importlib.util.find_spec(path.split(".")[0]) is None:
        raise NotInstalledError
    module, _, name = path.rpartition(".")
    optimizer = getattr(importlib.import_module(module), name)(params, **options)
    if name == "SophiaH":
        # Given none, its first step would ask autograd for one.
        optimizer.step(hessian=[torch.ones_like(param) for param in params])
    if hasattr(optimizer, "train"):
        optimizer.train()
    return Contender(optimizer, optimizer.step)


def _compiled(build: Builder, params: list[Tensor]) -> Contender:
    torch.compiler.reset()
    optimizer = build(params).optimizer
    return Contender(optimizer, torch.compile(lambda: optimizer.step()))


def _on_a_square(build: Builder, params: list[Tensor]) -> Contender:
    """The same optimizer on a square matrix of the thin tensor's size, to be timed beside it."""
    (thin,) = params
    side = math.isqrt(thin.numel())
    square = torch.nn.Parameter(thin.new_empty(side, side).uniform_(-0.05, 0.05))
    square.grad = torch.empty_like(square).uniform_(-1e-3, 1e-3)
    return build([square])
