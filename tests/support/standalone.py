"""The five optimizers again, on lists of Python floats, from docs/numerics.md and the papers.

Nothing here comes from fusedopt, torch or NumPy. Each function updates the lists `w` and `state`
of one tensor, given its gradient `g` and step number `t`.
"""

import math
import struct


def f32(x):
    """For + - * / and sqrt, rounding the float64 result gives the correct float32 result."""
    return struct.unpack("f", struct.pack("f", x))[0]


class F(float):
    """A float32. A float64 that meets one is rounded first."""

    def __new__(cls, x):
        return super().__new__(cls, f32(x))

    def __add__(self, other):
        return F(float(self) + f32(other))

    def __sub__(self, other):
        return F(float(self) - f32(other))

    def __mul__(self, other):
        return F(float(self) * f32(other))

    def __truediv__(self, other):
        return F(float(self) / f32(other))

    __radd__, __rmul__ = __add__, __mul__

    def sqrt(self):
        return F(math.sqrt(self))


def power(base, n):
    result = 1.0
    for bit in reversed(bin(n)[2:]):
        result, base = result * base if bit == "1" else result, base * base
    return result


def lane_sum(values, lanes, zero):
    totals = [zero] * lanes
    for i, value in enumerate(values):
        totals[i % lanes] += value
    while len(totals) > 1:
        totals = [a + b for a, b in zip(totals[::2], totals[1::2], strict=True)]
    return float(totals[0])


def sum_of_squares(x):
    chunks = [[v * v for v in x[i : i + 8192]] for i in range(0, len(x), 8192)]
    return lane_sum([lane_sum(chunk, 1024, F(0)) for chunk in chunks], 128, 0.0)


def norm(x):
    return math.sqrt(sum_of_squares(x))


def global_norm(grads):
    return f32(math.sqrt(lane_sum(map(sum_of_squares, grads), 128, 0.0)))


def zeros(state, w, *names):
    return [state.setdefault(name, [F(0)] * len(w)) for name in names]


def adam(w, g, state, t, lr, betas, eps, weight_decay, amsgrad=False, decoupled=False):
    (b1, b2), (m, v) = betas, zeros(state, w, "exp_avg", "exp_avg_sq")
    (peak,) = zeros(state, w, "max_exp_avg_sq") if amsgrad else (v,)
    shrink = 1 - lr * weight_decay if decoupled else 1
    size, unbias = lr / (1 - power(b1, t)), 1 / math.sqrt(1 - power(b2, t))
    for i, d in enumerate(g):
        if not decoupled:
            d = d + weight_decay * w[i]
        m[i] = b1 * m[i] + (1 - b1) * d
        v[i] = b2 * v[i] + (1 - b2) * d * d
        peak[i] = max(peak[i], v[i])
        w[i] = shrink * w[i] - size * m[i] / (peak[i].sqrt() * unbias + eps)


def adamw(w, g, state, t, **options):
    adam(w, g, state, t, **options, decoupled=True)


def lamb(w, g, state, t, lr, betas, eps, weight_decay, bias_correction=False, debias=False):
    (b1, b2), (m, v) = betas, zeros(state, w, "exp_avg", "exp_avg_sq")
    c1, c2 = 1 - power(b1, t), 1 - power(b2, t)
    unbias1, unbias2 = (1 / c1, 1 / math.sqrt(c2)) if bias_correction else (1, 1)
    u = []
    for i, d in enumerate(g):
        m[i] = b1 * m[i] + (1 - b1) * d
        v[i] = b2 * v[i] + (1 - b2) * d * d
        u.append(m[i] * unbias1 / (v[i].sqrt() * unbias2 + eps) + weight_decay * w[i])
    size = lr * (math.sqrt(c2) / c1 if debias else 1) * (min(norm(w), 10) / norm(u))
    w[:] = [wi - size * ui for wi, ui in zip(w, u, strict=True)]


def adan(w, g, state, t, lr, betas, eps, weight_decay, no_prox=False):
    b1, b2, b3 = betas
    m, d, n, previous = zeros(state, w, "exp_avg", "exp_avg_diff", "exp_avg_sq", "neg_pre_grad")
    c1, c2, c3 = (1 - power(beta, t) for beta in betas)
    for i, gi in enumerate(g):
        change = gi + previous[i] if t > 1 else F(0)
        ahead = gi + b2 * change
        m[i] = b1 * m[i] + (1 - b1) * gi
        d[i] = b2 * d[i] + (1 - b2) * change
        n[i] = b3 * n[i] + (1 - b3) * ahead * ahead
        previous[i] = F(-gi)
        u = (lr / c1 * m[i] + lr * b2 / c2 * d[i]) / (n[i].sqrt() * (1 / math.sqrt(c3)) + eps)
        if no_prox:
            w[i] = (1 - lr * weight_decay) * w[i] - u
        else:
            w[i] = (w[i] - u) * (1 / (1 + lr * weight_decay))


def lars(w, g, state, t, lr, momentum, weight_decay, eps, dampening=0, nesterov=False):
    (b,) = zeros(state, w, "momentum_buffer")
    trust = 0.01 * norm(w) / (norm(g) + weight_decay * norm(w) + eps)
    for i, gi in enumerate(g):
        d = trust * (gi + weight_decay * w[i])
        b[i] = momentum * b[i] + (1 - dampening) * d if t > 1 else d
        w[i] = w[i] - lr * (d + momentum * b[i] if nesterov else b[i])


def clipped(optimizer, grads, limit, eps):
    total = global_norm(grads)
    by_optimizer = {lamb: 1 / max(total / limit, 1), adan: min(limit / (total + eps), 1)}
    factor = by_optimizer.get(optimizer, min(limit / (total + 1e-6), 1))
    return [[gi * factor for gi in g] for g in grads]
