"""What offloading costs and saves on a GPU: python -m benchmarks.offload [--model 8b]

The first table times the optimizer's step alone, beside the rate at which the bus copies both ways.
The second times a whole training step of a Llama-shaped model in bf16, and gives its peak memory.
Contenders run one after another, since they would not fit into the memory together.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import pkgutil
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import fusedopt
from benchmarks.contender import NOT_INSTALLED, failure_message
from fusedopt.state.offload import ring


class Sizes(NamedTuple):
    vocabulary: int
    width: int
    hidden: int
    depth: int
    tokens: int


MODELS = {
    "1b": Sizes(32000, 2048, 5632, 20, 2048),
    "8b": Sizes(128256, 4096, 14336, 29, 2048),
    "tiny": Sizes(64, 64, 128, 2, 4),
}
MICRO_BATCHES, MAX_GRAD_NORM = 4, 1.0
_SMALLEST = dict(state_dtype="8bit", master_weights=False)


class Llama(nn.Module):
    """Llama's matrices, without its rotary positions. It returns its loss."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        vocabulary, width, hidden, depth, _ = sizes
        shapes = [*[(width, width)] * 4, (width, hidden), (width, hidden), (hidden, width)]
        self.tokens, self.head = (
            nn.Embedding(vocabulary, width),
            nn.Linear(width, vocabulary, False),
        )
        self.layers = nn.ModuleList(
            nn.ModuleList(nn.Linear(*shape, bias=False) for shape in shapes) for _ in range(depth)
        )

    def forward(self, inputs: Tensor) -> Tensor:
        x = self.tokens(inputs)
        for layer in self.layers:
            x = checkpoint(_layer, x, layer, use_reentrant=False, preserve_rng_state=False)
        return nn.functional.cross_entropy(self.head(_normed(x)), inputs.roll(-1))


def _normed(x: Tensor) -> Tensor:
    return x * x.square().mean(-1, keepdim=True).rsqrt()


def _layer(x: Tensor, layer: Any) -> Tensor:
    *projections, out, gate, up, down = layer
    q, k, v = (each(_normed(x)).view(1, len(x), -1, 64).transpose(1, 2) for each in projections)
    attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    x = x + out(attended.transpose(1, 2).reshape(x.shape))
    result: Tensor = x + down(nn.functional.silu(gate(_normed(x))) * up(_normed(x)))
    return result


class Entry(NamedTuple):
    """A contender, by the path of its class."""

    path: str
    options: dict[str, Any]
    offloads_grads: bool = False
    #: Whether the GPU is first filled so far that the state cannot stay on it.
    is_pressed: bool = False

    def build(self, params: list[Tensor]) -> Any:
        return pkgutil.resolve_name(self.path)(params, **self.options)


_OFFLOADED = dict(_SMALLEST, offload_state=True)
_PAGED = Entry("bitsandbytes.optim.PagedAdamW8bit", {}, is_pressed=True)
_TORCHAO = Entry("torchao.optim.CPUOffloadOptimizer", dict(fused=True))
STEPS = {
    "fusedopt, 8-bit state": Entry("fusedopt.AdamW", _OFFLOADED),
    "fusedopt, fp32 state and masters": Entry("fusedopt.AdamW", dict(offload_state=True)),
    "bitsandbytes, paged under pressure": _PAGED,
}
TRAINING = {
    "torch, fused": Entry("torch.optim.AdamW", dict(fused=True)),
    "bitsandbytes, 8-bit state": Entry("bitsandbytes.optim.AdamW8bit", {}),
    "torchao, offloaded, with no clipping": _TORCHAO,
    "fusedopt, 8-bit state": Entry("fusedopt.AdamW", _SMALLEST),
    "fusedopt, state offloaded": Entry("fusedopt.AdamW", _OFFLOADED),
    "fusedopt, state and gradients offloaded": Entry("fusedopt.AdamW", _OFFLOADED, True),
}


def seconds_of(work: Callable[[], object], rounds: int) -> float:
    """The median time from an idle GPU until all its work is done, after one round to warm up."""
    times = []
    for _ in range(1 + rounds):
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def two_way_rate(nbytes: int, rounds: int) -> float:
    """The bytes a second in each direction, while the bus is busy in both."""
    on_host = torch.zeros(2, nbytes, dtype=torch.uint8, pin_memory=True)
    on_gpu, streams = on_host.cuda(), (torch.cuda.Stream(), torch.cuda.Stream())
    copies = (on_gpu[0], on_host[0]), (on_host[1], on_gpu[1])

    def copy() -> None:
        for stream, (target, source) in zip(streams, copies, strict=True):
            with torch.cuda.stream(stream):
                target.copy_(source, non_blocking=True)

    return nbytes / seconds_of(copy, rounds)


def time_step(model: nn.Module, entry: Entry, rate: float, rounds: int) -> list[str]:
    params: list[Tensor] = list(model.parameters())
    for param in params:
        param.grad = torch.full_like(param, 1e-3)
    optimizer = entry.build(params)
    # This leaves as much room as our ring takes. Nothing touches the memory, so it costs no time.
    room = torch.cuda.mem_get_info()[0] - ring.BUFFERS * ring.LARGEST_WHOLE
    ballast = torch.empty(room * entry.is_pressed, dtype=torch.uint8, device="cuda")
    seconds = seconds_of(optimizer.step, rounds)
    del ballast
    share = (
        f"{optimizer.state_bytes() / seconds / rate:.0%}"
        if isinstance(optimizer, fusedopt.FusedOptimizer)
        else ""
    )
    return [f"{1e3 * seconds:.1f}", share]


def time_training(model: nn.Module, entry: Entry, sizes: Sizes, rounds: int) -> list[str]:
    params: list[Tensor] = list(model.parameters())
    optimizer, inputs = entry.build(params), torch.randint(sizes.vocabulary, (sizes.tokens,)).cuda()
    is_ours = isinstance(optimizer, fusedopt.FusedOptimizer)
    if is_ours:
        optimizer.max_grad_norm = MAX_GRAD_NORM

    def train() -> None:
        for _ in range(MICRO_BATCHES):
            with optimizer.offload_grads() if entry.offloads_grads else contextlib.nullcontext():
                (model(inputs) / MICRO_BATCHES).backward()
        if not (is_ours or entry is _TORCHAO):
            nn.utils.clip_grad_norm_(params, MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()

    torch.cuda.reset_peak_memory_stats()
    seconds, peak = seconds_of(train, rounds), torch.cuda.max_memory_allocated()
    return [
        f"{1e3 * seconds:.1f}",
        f"{peak / 1e9:.2f}",
        f"{peak / sum(map(torch.numel, params)):.2f}",
    ]


def table(
    sizes: Sizes,
    titles: Sequence[str],
    entries: dict[str, Entry],
    measure: Callable[..., list[str]],
) -> Iterator[str]:
    yield f"\n| Contender | {' | '.join(titles)} |\n{'|---' * (1 + len(titles))}|"
    for name, entry in entries.items():
        gc.collect()
        torch.cuda.empty_cache()
        try:
            # Each gets a new model, because torchao leaves hooks on the parameters.
            yield f"| {name} | {' | '.join(measure(_new_model(sizes), entry))} |"
        except ImportError:
            yield f"| {name} ({NOT_INSTALLED}) {'| ' * len(titles)}|"
        # A contender that runs out of memory is a result, and must not end the run.
        except (RuntimeError, MemoryError) as error:
            yield f"| {name} ({failure_message(error)}) {'| ' * len(titles)}|"


def _new_model(sizes: Sizes) -> nn.Module:
    with torch.device("meta"):
        model = Llama(sizes).bfloat16()
    for param in model.to_empty(device="cuda").parameters():
        nn.init.normal_(param, std=0.02)
    return model


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="1b")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args(arguments)
    if not torch.cuda.is_available():
        parser.error("offloading needs a GPU")
    sizes, rounds = MODELS[options.model], options.rounds
    rate = two_way_rate(min(2**30, 128 * sizes.width**2), rounds)
    print(
        f"On {torch.cuda.get_device_name()}, the bus copies {rate / 1e9:.1f} GB/s each way at once."
    )
    print(f"A training step has {MICRO_BATCHES} micro-batches of {sizes.tokens} tokens, and clips.")
    steps = table(
        sizes,
        ["Step, ms", "Of the bus's rate"],
        STEPS,
        partial(time_step, rate=rate, rounds=rounds),
    )
    titles = ["Training step, ms", "Peak on the GPU, GB", "Bytes a parameter"]
    for lines in (
        steps,
        table(sizes, titles, TRAINING, partial(time_training, sizes=sizes, rounds=rounds)),
    ):
        for line in lines:
            print(line, flush=True)


if __name__ == "__main__":
    main()
