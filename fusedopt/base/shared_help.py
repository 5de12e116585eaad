"""The explanation of the keywords that every optimizer takes, which each class's `help()` shows."""

from __future__ import annotations

import inspect
import re
import textwrap

KEYWORDS = {
    "max_grad_norm": "scale all gradients so that their joint norm is at most this, inside the "
    "step. None, the usual default, does not clip.",
    "max_tensor_grad_norm": "the same for each tensor's gradient on its own. This also works "
    "within `step_in_backward`.",
    "master_weights": "True, the default, keeps an fp32 copy of each 16-bit weight, so that small "
    'steps add up. "split" keeps the same value as the bf16 weight and 16 more bits. False keeps '
    "none.",
    "state_dtype": 'torch.float32, the default, or torch.bfloat16 or "8bit", which both round '
    "stochastically. A dtype's name will do too.",
    "stochastic_rounding": "unless this is False, 16-bit weights that have no masters are rounded "
    "up or down at random, so that small steps count on average.",
    "rounding_seed": "the seed of all stochastic rounding. Replicas of a model need the same one.",
    "skip_nonfinite": "change nothing in a step in which any gradient is infinite or NaN.",
    "skip_spikes": "also skip a step whose gradient norm is this many standard deviations, such as "
    "6.0, above the mean of the last 128.",
    "track_norms": "measure each tensor's gradient, weight and update, for `tensor_norms()`.",
    "offload_state": "keep the state and the masters of GPU parameters in the host's memory, and "
    "bring them to the GPU piece by piece in each step. That changes no bit.",
    "ema_decay": "keep an fp32 moving average of the weights with this decay rate, such as 0.999, "
    "for `ema_weights()` and `ema_param`. None, the default, keeps none.",
    "ema_warmup": "at a parameter's step n, limit that rate to (1 + n) / (10 + n).",
    "backend": '"auto", the default, takes the fastest that can run. "cuda", "triton", "cpu" and '
    '"reference" run or raise.',
    "capturable": "allow the step to be captured in a CUDA graph. Each group's lr then becomes a "
    "tensor on its device.",
    "fused": "let `torch.amp.GradScaler` leave unscaling and skipping to the step. The kernels are "
    "fused either way.",
    "maximize": "climb the gradient instead of descending it.",
    "foreach": "has no effect, and is accepted because torch's optimizers take it.",
    "differentiable": "must be False, because autograd cannot see a kernel.",
}
_HEADING = "Keyword Args:"
_PARAMS = (
    "`params` lists parameters, named parameters or groups, as for any torch optimizer. A group "
    "may have its own value of any option, and its own master_weights, state_dtype, "
    "stochastic_rounding and offload_state."
)


def with_shared_keywords(docstring: str) -> str:
    """Append each keyword that `docstring` does not explain itself."""
    if _HEADING in docstring:
        return docstring
    entries = (
        textwrap.fill(f"{name}: {text}", 92, initial_indent=" " * 4, subsequent_indent=" " * 8)
        for name, text in KEYWORDS.items()
        if not re.search(rf"^ +{name}: ", docstring, re.MULTILINE)
    )
    parts = inspect.cleandoc(docstring), textwrap.fill(_PARAMS, 92), _HEADING
    return "\n".join(["\n\n".join(parts), *entries])
