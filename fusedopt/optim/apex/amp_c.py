"""The optimizer functions of apex's `amp_C` extension, run by fusedopt's own rules.

Every function takes apex's arguments: a chunk size, which changes nothing; `flag`, an int32 tensor
of one element; and `lists`, which holds one list of tensors for each operand. None of them waits
for the GPU, and the optimizer steps never write to a gradient.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedopt import devices
from fusedopt.base.keywords import Rate
from fusedopt.lang import Rule
from fusedopt.optim.adam import AdamRule
from fusedopt.optim.lamb import LambRule
from fusedopt.optim.sgd import SgdRule
from fusedopt.schema import checks
from fusedopt.schema.checks import checked_count
from fusedopt.state import plain
from fusedopt.step import tensor_lists

Lists = Sequence[Sequence[Tensor]]

_CHECKS = checks.table(
    beta1=checks.fraction,
    beta2=checks.fraction,
    **dict.fromkeys(["eps", "weight_decay", "momentum", "dampening"], checks.non_negative),
    **checks.switches("bias_correction", "grad_averaging", "nesterov", "wd_after_momentum"),
)


def multi_tensor_l2norm(
    chunk_size: int,
    flag: Tensor,
    lists: Lists,
    per_tensor: bool | None = False,
    *,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Compute the 2-norm of many tensors together, as `amp_C.multi_tensor_l2norm` does.

    Args:
        chunk_size: has no effect. `multi_tensor_applier` supplies it.
        flag: an int32 tensor of one element. It is set to 1 if an element is infinite or NaN, and
            is never cleared.
        lists: `[tensors]`, a list that holds one list of tensors, all on one device.
        per_tensor: also return the norm of each tensor.
        backend: "auto", "cuda", "triton", "cpu" or "reference". A named one runs or raises.

    Returns:
        Two float32 tensors on that device. The first holds the total norm as its one element. The
        second holds each tensor's norm, and is empty without `per_tensor`.

    Examples:
        >>> flag = torch.zeros(1, dtype=torch.int32)
        >>> tensors = [torch.ones(9), torch.ones(16)]
        >>> norm, norms = fusedopt.multi_tensor_l2norm(65536, flag, [tensors], True)
        >>> norm, norms
        (tensor([5.]), tensor([3., 4.]))
    """
    return multi_tensor_unscale_l2norm(chunk_size, flag, lists, 1.0, per_tensor, backend=backend)


def multi_tensor_unscale_l2norm(
    chunk_size: int,
    flag: Tensor,
    lists: Lists,
    inv_scale: Rate,
    per_tensor: bool | None = False,
    *,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Compute the 2-norm that many tensors would have after unscaling, without changing them.

    Args:
        chunk_size: has no effect. `multi_tensor_applier` supplies it.
        flag: an int32 tensor of one element. It is set to 1 if an element is infinite or NaN, and
            is never cleared.
        lists: `[tensors]`, a list that holds one list of tensors, all on one device.
        inv_scale: the factor on every element, which is one over the loss scale. It is a number
            above 0, or a tensor of one element.
        per_tensor: also return the norm of each tensor.
        backend: "auto", "cuda", "triton", "cpu" or "reference". A named one runs or raises.

    Returns:
        Two float32 tensors on that device. The first holds the total norm as its one element. The
        second holds each tensor's norm, and is empty without `per_tensor`.

    Examples:
        >>> from fusedopt.compat.apex import multi_tensor_unscale_l2norm
        >>> flag = torch.zeros(1, dtype=torch.int32)
        >>> grads = [torch.full((4,), 128.0)]
        >>> norm, _ = multi_tensor_unscale_l2norm(65536, flag, [grads], 1 / 128)
        >>> norm
        tensor([2.])
    """
    (tensors,) = _operands(lists, 1)
    if not tensors:
        return flag.new_zeros(1, dtype=torch.float32), flag.new_zeros(0, dtype=torch.float32)
    found = tensor_lists.statistics(tensors, _inverse("inv_scale", inv_scale), backend=backend)
    _set_flag(flag, found.nonfinite)
    each = found.squares if per_tensor else found.squares[:0]
    return found.norm.reshape(1), each.sqrt().float()


def multi_tensor_scale(
    chunk_size: int, flag: Tensor, lists: Lists, scale: Rate, *, backend: str = "auto"
) -> None:
    """Set `target = source * scale` for many pairs of tensors, as `amp_C.multi_tensor_scale` does.

    Args:
        chunk_size: has no effect. `multi_tensor_applier` supplies it.
        flag: an int32 tensor of one element. It is set to 1 if a source holds an infinity or a NaN,
            and is never cleared. The targets are written either way.
        lists: `[sources, targets]`. A target has its source's shape, and may have another dtype. To
            scale in place, pass the same list twice.
        scale: the factor, as a number or a tensor of one element.
        backend: "auto", "cuda", "triton", "cpu" or "reference". A named one runs or raises.

    Examples:
        >>> flag = torch.zeros(1, dtype=torch.int32)
        >>> grads = [torch.full((2,), 128.0)]
        >>> fusedopt.multi_tensor_scale(65536, flag, [grads, grads], 1 / 128)
        >>> grads
        [tensor([1., 1.])]
    """
    sources, targets = _operands(lists, 2)
    if isinstance(scale, Tensor) and scale.numel() != 1:
        raise ValueError("a tensor scale must hold one number")
    if sources or targets:
        _set_flag(flag, tensor_lists.scale(sources, targets, scale, backend))


def multi_tensor_axpby(
    chunk_size: int,
    flag: Tensor,
    lists: Lists,
    a: float,
    b: float,
    arg_to_check: int,
    *,
    backend: str = "auto",
) -> None:
    """Set `out = a * x + b * y` for many triples of tensors, as `amp_C.multi_tensor_axpby` does.

    This takes several passes, and a temporary fp32 copy of every y.

    Args:
        chunk_size: has no effect. `multi_tensor_applier` supplies it.
        flag: an int32 tensor of one element. It is set to 1 if a checked input holds an infinity or
            a NaN, and is never cleared.
        lists: `[xs, ys, outs]`. An output may be the same tensor as its x or its y.
        a: the factor on x.
        b: the factor on y.
        arg_to_check: 0 checks x, 1 checks y, and -1 checks both. Any other value checks neither.
        backend: "auto", "cuda", "triton", "cpu" or "reference". A named one runs or raises.

    Examples:
        >>> from fusedopt.compat.apex import multi_tensor_axpby
        >>> flag = torch.zeros(1, dtype=torch.int32)
        >>> x, y, out = torch.ones(2), torch.ones(2), torch.empty(2)
        >>> multi_tensor_axpby(65536, flag, [[x], [y], [out]], 2.0, 3.0, -1)
        >>> out
        tensor([5., 5.])
    """
    xs, ys, outs = _operands(lists, 3)
    if not (xs or ys or outs):
        return
    sums = [torch.empty_like(y, dtype=torch.promote_types(y.dtype, torch.float32)) for y in ys]
    if arg_to_check in (-1, 0):
        _set_flag(flag, tensor_lists.scale(xs, sums, a, backend))
    y_is_bad = tensor_lists.scale(ys, sums, b, backend)
    # A step of plain SGD at the rate -a, with x as the gradient, adds a * x to the sums.
    descent = {"lr": -a, "weight_decay": 0, "wd_after_momentum": False}
    tensor_lists.update(SgdRule(), descent, xs, sums, backend=backend)
    if arg_to_check in (-1, 1):
        _set_flag(flag, y_is_bad)
    tensor_lists.scale(sums, outs, 1.0, backend)


def multi_tensor_adam(
    chunk_size: int,
    flag: Tensor,
    lists: Lists,
    lr: Rate,
    beta1: float,
    beta2: float,
    epsilon: float,
    step: int | Tensor,
    mode: int,
    bias_correction: int,
    weight_decay: float,
    *,
    backend: str = "auto",
) -> None:
    """Take one Adam step in place on lists of tensors, as `amp_C.multi_tensor_adam` does.

    Args:
        chunk_size: has no effect. `multi_tensor_applier` supplies it.
        flag: is ignored, as in apex.
        lists: `[grads, params, exp_avgs, exp_avg_sqs]`. An optional fifth list holds fp32 master
            weights, which are then stepped and copied into the params.
        lr: the learning rate.
        beta1: the decay rate of the moving average of the gradient.
        beta2: the decay rate of the moving average of the squared gradient.
        epsilon: is added to the root of the second moment, so that the divisor is never zero.
        step: the number of this step, counted from 1, as an int or a tensor. The caller advances
            it.
        mode: 1 decouples the weight decay, as AdamW does, and 0 adds it to the gradient.
        bias_correction: 1 divides both moments by `1 - beta ** step`, and 0 does not.
        weight_decay: the strength of the weight decay.
        backend: "auto", "cuda", "triton", "cpu" or "reference". A named one runs or raises.

    Examples:
        >>> from fusedopt.compat.apex import multi_tensor_adam
        >>> flag = torch.zeros(1, dtype=torch.int32)
        >>> lists = [[torch.ones(4)], [torch.ones(4)], [torch.zeros(4)], [torch.zeros(4)]]
        >>> multi_tensor_adam(
        ...     65536, flag, lists, lr=1e-3, beta1=0.9, beta2=0.999, epsilon=1e-8, step=1,
        ...     mode=1, bias_correction=1, weight_decay=0.01,
        ... )
    """
    options = _adam_options(lr, beta1, beta2, epsilon, mode, bias_correction, weight_decay)
    _adam(lists, options, step, None, backend)


def multi_tensor_adam_capturable(
    chunk_size: int,
    flag: Tensor,
    lists: Lists,
    lr: Rate,
    beta1: float,
    beta2: float,
    epsilon: float,
    step: int | Tensor,
    mode: int,
    bias_correction: int,
    weight_decay: float,
    inv_scale: Rate,
    *,
    backend: str = "auto",
) -> None:
    """Take one Adam step in place on gradients that carry a loss scale, unless `flag` is set.

    This is `amp_C.multi_tensor_adam_capturable`, and also `multi_tensor_adam_capturable_master`.

    Args:
        chunk_size: has no effect. `multi_tensor_applier` supplies it.
        flag: an int32 tensor of one element. If it is not 0, nothing is written.
        lists: `[grads, params, exp_avgs, exp_avg_sqs]`. An optional fifth list holds fp32 master
            weights, which are then stepped and copied into the params.
        lr: the learning rate, as a number or a tensor of one element.
        beta1: the decay rate of the moving average of the gradient.
        beta2: the decay rate of the moving average of the squared gradient.
        epsilon: is added to the root of the second moment, so that the divisor is never zero.
        step: the number of this step, counted from 1, as an int or a tensor. The caller advances
            it.
        mode: 1 decouples the weight decay, as AdamW does, and 0 adds it to the gradient.
        bias_correction: 1 divides both moments by `1 - beta ** step`, and 0 does not.
        weight_decay: the strength of the weight decay.
        inv_scale: the factor on the gradients, which is one over the loss scale. It is a number
            above 0, or a tensor of one element. The gradients themselves are not changed.
        backend: "auto", "cuda", "triton", "cpu" or "reference". A named one runs or raises.

    Examples:
        >>> from fusedopt.compat.apex import multi_tensor_adam_capturable
        >>> flag = torch.zeros(1, dtype=torch.int32)
        >>> lists = [[torch.ones(4)], [torch.ones(4)], [torch.zeros(4)], [torch.zeros(4)]]
        >>> multi_tensor_adam_capturable(
        ...     65536, flag, lists, lr=1e-3, beta1=0.9, beta2=0.999, epsilon=1e-8, step=1,
        ...     mode=1, bias_correction=1, weight_decay=0.01, inv_scale=1 / 128,
        ... )
    """
    options = _adam_options(lr, beta1, beta2, epsilon, mode, bias_correction, weight_decay)
    _adam(lists, options | {"grad_scale": _inverse("inv_scale", inv_scale)}, step, flag, backend)


#: apex uses this name for the same step with master weights as a fifth list.
multi_tensor_adam_capturable_master = multi_tensor_adam_capturable


def multi_tensor_sgd(
    chunk_size: int,
    flag: Tensor,
    lists: Lists,
    weight_decay: float,
    momentum: float,
    dampening: float,
    lr: Rate,
    nesterov: bool,
    first_run: bool,
    wd_after_momentum: bool,
    scale: Rate,
    *,
    backend: str = "auto",
) -> None:
    """Take one SGD step in place on lists of tensors, as `amp_C.multi_tensor_sgd` does.

    Args:
        chunk_size: has no effect. `multi_tensor_applier` supplies it.
        flag: an int32 tensor of one element. If it is not 0, nothing is written.
        lists: `[grads, params, momentum_buffers]`. If the params are fp32 master weights, an
            optional fourth list holds the 16-bit weights, into which the new params are copied.
        weight_decay: an L2 penalty, so this multiple of the weight is added to the gradient.
        momentum: the factor by which the buffers decay in each step. At 0 they are not used.
        dampening: the gradient enters the buffer times `1 - dampening`, except with `first_run`.
        lr: the learning rate.
        nesterov: step along the gradient plus `momentum` times the new buffer.
        first_run: start the buffers as the gradients, whatever they hold.
        wd_after_momentum: add the weight decay to the update after the momentum, so that it never
            enters the buffer.
        scale: the factor on the gradients, which is one over the loss scale. It is a number above
            0, or a tensor of one element. The gradients themselves are not changed.
        backend: "auto", "cuda", "triton", "cpu" or "reference". A named one runs or raises.

    Examples:
        >>> from fusedopt.compat.apex import multi_tensor_sgd
        >>> flag = torch.zeros(1, dtype=torch.int32)
        >>> lists = [[torch.ones(4)], [torch.ones(4)], [torch.zeros(4)]]
        >>> multi_tensor_sgd(
        ...     65536, flag, lists, weight_decay=0.0, momentum=0.9, dampening=0.0, lr=0.1,
        ...     nesterov=False, first_run=True, wd_after_momentum=False, scale=1.0,
        ... )
    """
    grads, params, buffers, *copies = _operands(lists, 3, 4)
    options = dict(lr=lr, weight_decay=weight_decay, momentum=momentum, dampening=dampening)
    options |= dict(nesterov=nesterov, wd_after_momentum=wd_after_momentum)
    options["grad_scale"] = _inverse("scale", scale)
    rule, state = SgdRule(momentum=bool(momentum)), [buffers] if momentum else []
    _update(rule, options, [grads, params, *state], copies, 1 if first_run else 2, flag, backend)


def multi_tensor_lamb(
    chunk_size: int,
    flag: Tensor,
    lists: Lists,
    lr: Rate,
    beta1: float,
    beta2: float,
    epsilon: float,
    step: int | Tensor,
    bias_correction: int,
    weight_decay: float,
    grad_averaging: int,
    mode: int,
    global_grad_norm: Rate,
    max_grad_norm: float,
    use_nvlamb: bool | None = False,
    *,
    backend: str = "auto",
) -> None:
    """Take one `FusedLAMB` step in place on lists of tensors, as `amp_C.multi_tensor_lamb` does.

    Args:
        chunk_size: has no effect. `multi_tensor_applier` supplies it.
        flag: is ignored, as in apex.
        lists: `[grads, params, exp_avgs, exp_avg_sqs]`.
        lr: the learning rate.
        beta1: the decay rate of the moving average of the gradient.
        beta2: the decay rate of the moving average of the squared gradient.
        epsilon: is added to the root of the second moment, so that the divisor is never zero.
        step: the number of this step, counted from 1, as an int or a tensor. The caller advances
            it.
        bias_correction: 1 divides both moments by `1 - beta ** step`, and 0 does not.
        weight_decay: the strength of the weight decay.
        grad_averaging: with 1, the gradient enters the first moment times `1 - beta1`. With 0, it
            enters whole.
        mode: 1 adds `weight_decay` times the weight to Adam's update, before the trust ratio is
            taken. 0 adds it to the gradient.
        global_grad_norm: the norm of all the model's gradients, as `multi_tensor_l2norm` gives it.
        max_grad_norm: if `global_grad_norm` is larger, the step scales the gradients down to this
            norm. 0 turns clipping off.
        use_nvlamb: apply the trust ratio even if `weight_decay` is 0. Otherwise that is Adam's
            step.
        backend: "auto", "cuda", "triton", "cpu" or "reference". A named one runs or raises.

    Examples:
        >>> from fusedopt.compat.apex import multi_tensor_lamb
        >>> flag = torch.zeros(1, dtype=torch.int32)
        >>> lists = [[torch.ones(4)], [torch.ones(4)], [torch.zeros(4)], [torch.zeros(4)]]
        >>> norm, _ = fusedopt.multi_tensor_l2norm(65536, flag, lists[:1])
        >>> multi_tensor_lamb(
        ...     65536, flag, lists, lr=1e-3, beta1=0.9, beta2=0.999, epsilon=1e-6, step=1,
        ...     bias_correction=1, weight_decay=0.01, grad_averaging=1, mode=1,
        ...     global_grad_norm=norm, max_grad_norm=1.0,
        ... )
    """
    checks.switch("mode", plain.of(mode))
    checks.limit("max_grad_norm", max_grad_norm)
    options: dict[str, Any] = dict(
        lr=lr,
        beta1=beta1,
        beta2=beta2,
        eps=epsilon,
        weight_decay=weight_decay,
        bias_correction=bias_correction,
        grad_averaging=grad_averaging,
        adam_w_mode=mode,
        always_adapt=bool(use_nvlamb),
    )
    options |= dict(adam=False, debias=False, trust_clip=False, clamp_value=math.inf)
    if max_grad_norm:
        ratio = torch.as_tensor(global_grad_norm, dtype=torch.float64) / max_grad_norm
        options["grad_scale"] = ratio.clamp(min=1)
    _update(LambRule(), options, _operands(lists, 4), [], step, None, backend)


def _adam_options(*values: Any) -> dict[str, Any]:
    names = "lr beta1 beta2 eps decoupled_weight_decay bias_correction weight_decay"
    options = dict(zip(names.split(), values, strict=True))
    checks.switch("mode", plain.of(options["decoupled_weight_decay"]))
    return options


def _adam(
    lists: Lists, options: Mapping[str, Any], step: int | Tensor, flag: Tensor | None, backend: str
) -> None:
    grads, params, exp_avgs, exp_avg_sqs, *masters = _operands(lists, 4, 5)
    stepped, copies = (masters[0], [params]) if masters else (params, [])
    _update(
        AdamRule(), options, [grads, stepped, exp_avgs, exp_avg_sqs], copies, step, flag, backend
    )


def _update(
    rule: Rule,
    options: Mapping[str, Any],
    operands: Lists,
    copies: Lists,
    step: int | Tensor,
    flag: Tensor | None,
    backend: str,
) -> None:
    """Step `operands`, which are the gradients, the params and the rule's state.

    Then copy the new params into each list of `copies`.
    """
    grads, params, *state = operands
    options = {name: plain.of(value) for name, value in options.items()}
    for name in _CHECKS.keys() & options.keys():
        _CHECKS[name](name, options[name])
    is_on_host = not isinstance(step, Tensor) or devices.is_host(step.device)
    if is_on_host and checked_count(step, "step") == 0 and not _may_be_set(flag):
        raise ValueError("step counts from 1, and is 0")
    for targets in copies:
        if [tensor.shape for tensor in targets] != [param.shape for param in params]:
            raise ValueError("the masters and the weights differ in their number or their shapes")
    if not any(operands):
        return
    named = dict(zip(rule.state, state, strict=True))
    for targets in copies:
        tensor_lists.check_scale(params, targets, backend)
    # SGD is given no count of steps, and would draw the same random bits in every one.
    at_random = not isinstance(rule, SgdRule)
    tensor_lists.update(rule, options, grads, params, named, step, flag, backend, at_random)
    for targets in copies:
        tensor_lists.scale(params, targets, 1.0, backend, skip=flag)


def _may_be_set(flag: Tensor | None) -> bool:
    """Whether `flag` is set, or is on a GPU, where reading it would mean a wait.

    A step number of 0 is then allowed, because a script whose first step overflows has not counted
    it.
    """
    return flag is not None and (not devices.is_host(flag.device) or bool(flag))


def _inverse(name: str, factor: Rate) -> Rate:
    """Turn apex's factor on the gradients into the divisor that rules take.

    The rule inverts the divisor again. Both inversions are in float64, so an fp32 factor comes back
    exactly.
    """
    if not isinstance(factor, Tensor):
        checks.positive(name, factor)
        return 1 / float(factor)
    if factor.numel() != 1:
        raise ValueError(f"a tensor {name} must hold one number")
    return factor.double().reciprocal()


def _operands(lists: Lists, *counts: int) -> Lists:
    if len(lists) not in counts or any(isinstance(tensors, Tensor) for tensors in lists):
        number = " or ".join(map(str, counts))
        raise ValueError(f"this operation takes a list of {number} list(s) of tensors")
    return lists


def _set_flag(flag: Tensor, condition: Tensor) -> None:
    flag.masked_fill_(condition.to(flag.device), 1)
