"""A layer of Llama-3-8B, exported from PyTorch on meta tensors and profiled without data.

python -m benchmarks.ascend.llama [--operators] [--only REGEX]

The roofline adds up the four products and attention, each at the cube's peak or HBM's, whichever is slower.
It leaves no time for a launch, a norm, the rotary embedding, quantising or the activation.
"""

import argparse
import re
import time
from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tilewright as tw
from benchmarks.ascend.fusion import TARGETS
from tilewright import ascend as asc

MOST_RATIO = 1.3
CUBE_FLOPS_PER_CYCLE = 2 * 16**3
"""Of one core, on 16-bit floats. On int8 it is twice that."""


class Config(NamedTuple):
    width: int = 4096
    heads: int = 32
    key_heads: int = 8
    hidden: int = 14336
    context: int = 4096

    @property
    def depth(self) -> int:
        return self.width // self.heads


class Workload(NamedTuple):
    """With one token, each sequence attends to a full cache. With more, they are its whole prompt."""

    batch: int
    tokens: int


WORKLOADS = {"decoding": Workload(1, 1), "4,096 tokens": Workload(1, 4096)}


class W8A8Linear(nn.Module):
    """int8 weights with a scale for each channel, and activations quantised for each token."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.randint(-127, 128, (outputs, inputs), dtype=torch.int8))
        self.register_buffer("scale", torch.full((outputs,), inputs**-0.5 / 127))

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2).float()
        scale = rows.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 127
        sums = torch._int_mm((rows / scale).round().clamp(-128, 127).to(torch.int8), self.weight.T)
        return (sums.float() * self.scale * scale).to(x.dtype).unflatten(0, x.shape[:-1])


class Layer(nn.Module):
    """As servers have it: q, k and v are one product, and so are gate and up."""

    def __init__(self, config: Config, batch: int, *, is_quantised: bool) -> None:
        super().__init__()
        self.config, (width, heads, key_heads, hidden, context) = config, config

        def linear(inputs: int, outputs: int) -> nn.Module:
            if is_quantised:
                return W8A8Linear(inputs, outputs)
            return nn.Linear(inputs, outputs, bias=False, dtype=torch.bfloat16)

        self.attention_norm, self.mlp_norm = (nn.RMSNorm(width, 1e-5, dtype=torch.bfloat16) for _ in range(2))
        self.qkv, self.out = linear(width, (heads + 2 * key_heads) * config.depth), linear(width, width)
        self.gate_up, self.down = linear(width, 2 * hidden), linear(hidden, width)
        for name in ("keys", "values"):
            self.register_buffer(
                name, torch.zeros(batch, key_heads, context, config.depth, dtype=torch.bfloat16)
            )

    def forward(self, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, is_written: Tensor) -> Tensor:
        """A model works the last three out of the positions, once for all layers."""
        heads, key_heads = self.config.heads, self.config.key_heads
        projected = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, self.config.depth))
        turning, v = projected.split([heads + key_heads, key_heads], -2)
        a, b = turning.float().chunk(2, -1)
        cos, sin = cos[:, None], sin[:, None]
        turned = torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)
        q, k, v = (each.transpose(1, 2) for each in (*turned.split([heads, key_heads], -2), v))
        self.keys.index_copy_(2, positions, k)
        self.values.index_copy_(2, positions, v)
        if x.shape[1] > 1:
            attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        else:
            attended = F.scaled_dot_product_attention(q, self.keys, self.values, is_written, enable_gqa=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


def example(config: Config, workload: Workload) -> tuple[Tensor, ...]:
    x = torch.randn(*workload, config.width, dtype=torch.bfloat16)
    positions = torch.arange(workload.tokens) + (config.context // 2) * (workload.tokens == 1)
    angles = positions[:, None] * 500_000.0 ** -torch.linspace(0, 1, config.depth // 2)
    return x, positions, angles.cos(), angles.sin(), torch.arange(config.context)[None] <= positions[-1]


def plan_without_data(config: Config, workload: Workload, target: str, *, is_quantised: bool) -> tw.Plan:
    with torch.device("meta"):
        layer = Layer(config, workload.batch, is_quantised=is_quantised).requires_grad_(False)
        return tw.plan(torch.export.export(layer, example(config, workload)), target=target)


def roofline_us(config: Config, workload: Workload, target: str, *, is_quantised: bool) -> float:
    chip, (batch, tokens), (width, heads, key_heads, hidden, context) = asc.chip(target), workload, config
    flops_per_us = CUBE_FLOPS_PER_CYCLE * chip.cube_cores * chip.clock_ghz * 1e3
    bytes_per_us, weight_bytes = chip.timing.hbm_tb_per_s * 1e6, 1 if is_quantised else 2
    weights = width * ((heads + 2 * key_heads) * config.depth + width + 3 * hidden)
    products_us = weights * weight_bytes * max(batch * tokens / flops_per_us, 1 / bytes_per_us)
    keys, pairs = (context, context) if tokens == 1 else (tokens, tokens * (tokens + 1) / 2)
    attention_us = max(pairs * width / flops_per_us, keys * key_heads * config.depth / bytes_per_us)
    return products_us + 4 * batch * attention_us


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--operators", action="store_true", help="print each profile, with its table")
    parser.add_argument("--only", default="", metavar="REGEX", help="of the first three columns")
    arguments = parser.parse_args()
    print("| Work | Types | Chip | Kernels | Modelled µs | Roofline µs | Ratio | Seconds to get |")
    print("|---|---|---|---:|---:|---:|---:|---:|")
    for name, is_quantised, target in product(WORKLOADS, (False, True), TARGETS):
        case = f"{name} | {'W8A8' if is_quantised else 'bfloat16'} | {target}"
        if not re.search(arguments.only, case):
            continue
        start, setting = time.process_time(), (Config(), WORKLOADS[name], target)
        profile = plan_without_data(*setting, is_quantised=is_quantised).profile()
        bound_us, seconds = roofline_us(*setting, is_quantised=is_quantised), time.process_time() - start
        ratio = f"{profile.time_us / bound_us:.2f}"
        ratio = ratio if profile.time_us <= MOST_RATIO * bound_us else f"**{ratio}**"
        figures = (
            f"{len(profile.launches)} | {profile.time_us:,.0f} | {bound_us:,.0f} | {ratio} | {seconds:.0f}"
        )
        print(f"| {case} | {figures} |", *[profile] * arguments.operators, sep="\n", flush=True)


if __name__ == "__main__":
    main()
