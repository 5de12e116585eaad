"""Orthogonalises matrices by Newton-Schulz iteration, with torch's batched matrix products.

Each step maps a singular value s to a s + b s^3 + c s^5, which pushes those in (0, 1] towards 1.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fusedopt._torch import cpu_multiplies_bf16

#: The coefficients (a, b, c) of each step.
Schedule = Sequence[Sequence[float]]
#: The coefficients of every step, or a schedule, or the name of one.
Coefficients = Sequence[float] | Schedule | str

USUAL = (3.4445, -4.775, 2.0315)


def _after_dividing(schedule: Schedule, divisor: float) -> Schedule:
    """The schedule that first divides its matrix by `divisor`, as part of its first step."""
    (a, b, c), *others = schedule
    return [(a / divisor, b / divisor**3, c / divisor**5), *others]


#: Amsel et al., "The Polar Express", arXiv:2505.16932. These are dion's coefficients, which expect
#: a margin of 2% for the rounding of the norm.
_POLAR_EXPRESS = [
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
]
PRESETS = {"polar_express": _after_dividing(_POLAR_EXPRESS, 1.02)}

#: One product takes matrices of at most this many elements in all, which bounds its temporaries.
_MOST_ELEMENTS = 2**25


def orthogonalize_(matrices: Tensor, schedule: Schedule, by_gram: bool) -> None:
    """Overwrite a stack of bf16 matrices, whose singular values must be at most 1."""
    # The products are cheapest with the shorter side as the rows.
    wide = matrices.mT if matrices.shape[1] > matrices.shape[2] else matrices
    _, rows, columns = wide.shape
    iterate, dtype, count = _method(rows, columns, matrices.device, by_gram)
    with torch.autocast(matrices.device.type, enabled=False):
        for some in wide.split(count):
            some.copy_(iterate(some.to(dtype), schedule))


def working_bytes(shape: Sequence[int], device: torch.device, by_gram: bool) -> int:
    """The most memory that `orthogonalize_` holds at a time, for a stack of this shape."""
    rows, columns = sorted(shape[1:])
    iterate, dtype, count = _method(rows, columns, device, by_gram)
    elements = rows * (2 * columns + rows * (5 if iterate is _on_gram else 2))
    return min(count, shape[0]) * elements * dtype.itemsize


def _method(
    rows: int, columns: int, device: torch.device, by_gram: bool
) -> tuple[Callable[[Tensor, Schedule], Tensor], torch.dtype, int]:
    """The iteration, its dtype, and how many matrices it takes at once."""
    iterate = _on_gram if by_gram and columns >= 2 * rows else _directly
    if device.type != "cpu":
        # The Gram matrix squares the condition number, and so needs fp16's three further bits.
        dtype = torch.float16 if iterate is _on_gram else torch.bfloat16
    else:
        # On a CPU without instructions for it, a 16-bit product is far slower than one in fp32.
        dtype = torch.bfloat16 if iterate is _directly and cpu_multiplies_bf16() else torch.float32
    return iterate, dtype, max(1, _MOST_ELEMENTS // max(1, rows * columns))


def _directly(x: Tensor, schedule: Schedule) -> Tensor:
    for a, b, c in schedule:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _on_gram(x: Tensor, schedule: Schedule) -> Tensor:
    """Take several steps on the small square matrix x x^T, and only then multiply x itself.

    Rounding gives that matrix negative eigenvalues, which each step enlarges. So it is computed
    afresh after two steps, and then after every three.
    """
    for steps in filter(
        None, [schedule[:2], *(schedule[i : i + 3] for i in range(2, len(schedule), 3))]
    ):
        x = _product_of(steps, x @ x.mT) @ x
    return x


def _product_of(steps: Schedule, gram: Tensor) -> Tensor:
    """The matrix by which these steps together multiply x, whose Gram matrix is given."""
    for number, (a, b, c) in enumerate(steps):
        # A step multiplies x by a I + rest. The products add the two, in higher precision.
        rest = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        if number == 0:
            product = rest.clone()
            product.diagonal(dim1=1, dim2=2).add_(a)
        else:
            product = torch.baddbmm(product, rest, product, beta=a)
        if number + 1 < len(steps):
            half = torch.baddbmm(gram, gram, rest, beta=a)
            gram = torch.baddbmm(half, rest, half, beta=a)
    return product
