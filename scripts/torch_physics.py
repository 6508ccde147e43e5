"""Column physics in PyTorch, on whole states, from the formulas in docs/reference/physics.md."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

CP, LATENT, DAY = 1004.0, 2.51e6, 86400.0


@dataclass
class Windows:
    """In K, g/kg and days. The first three are [window, time, entry]."""

    states: Tensor
    advection: Tensor
    surface: Tensor
    mass: Tensor
    days: float

    @staticmethod
    def load(path: Path, dtype: torch.dtype) -> "Windows":
        arrays = {name: torch.from_numpy(array).double() for name, array in np.load(path).items()}
        mass = arrays["layer_mass"].flatten()
        units = torch.tensor([1 / CP, 1e3], dtype=torch.float64).repeat_interleave(len(mass))
        parts = [arrays["target"] * units, arrays["advection"] * units * DAY, arrays["surface"]]
        states, advection, surface = (part.to(dtype) for part in parts)
        return Windows(
            states, advection, surface, mass.to(dtype), float(arrays["dt_seconds"]) / DAY
        )


@dataclass
class Options:
    hidden: int = 128
    skip: bool = True
    normalization: str = "variable"
    output_scale: tuple[float, float] = (1.0, 1.0)
    input_levels: tuple[int, int] | None = None
    relaxation_days: float | None = None
    limiter: str = "conserving"
    scheme: str = "split"
    substeps: int = 1


class Physics:
    def __init__(self, data: Windows, options: Options) -> None:
        self.options, self.levels, self.days = options, len(data.mass), data.days
        self.mass, levels, dtype = data.mass, self.levels, data.mass.dtype
        inputs = torch.cat([data.states, data.surface], -1).flatten(0, 1)
        self.mean, self.scale = inputs.mean(0), inputs.std(0, correction=0)
        by_level = self.scale[:-3].view(2, levels)
        self.variance = (by_level**2 * data.mass).sum(1) / data.mass.sum()
        if options.normalization == "variable":
            self.scale[:-3] = by_level.mean(1).repeat_interleave(levels)
        seen = options.input_levels or (levels, levels)
        self.mask = torch.cat([*(torch.arange(levels) < n for n in seen), torch.ones(3)]).to(dtype)
        self.gain = torch.tensor(options.output_scale, dtype=dtype).repeat_interleave(levels)
        sizes = [(2 * levels + 3, options.hidden), (options.hidden, 2 * levels)]
        self.layers = torch.nn.ModuleList(torch.nn.Linear(*size, dtype=dtype) for size in sizes)
        if options.skip:
            self.layers.append(torch.nn.Linear(2 * levels + 3, 2 * levels, bias=False, dtype=dtype))

    def tendency(self, x: Tensor, surface: Tensor) -> Tensor:
        a = (torch.cat([x, surface], -1) - self.mean) * (self.mask / self.scale)
        y = self.layers[1](torch.relu(self.layers[0](a)))
        f = (y + self.layers[2](a) if self.options.skip else y) * self.gain
        tau = self.options.relaxation_days
        return f if tau is None else f - (x - self.mean[:-3]) / tau

    def limited(self, f: Tensor, x: Tensor, h: float) -> Tensor:
        if self.options.limiter == "off":
            return f
        heating, moistening = f.chunk(2, -1)
        floored = torch.maximum(moistening, (1e-9 - x[..., self.levels :]) / h)
        if self.options.limiter == "conserving":
            heating = heating - LATENT / CP / 1e3 * (floored - moistening)
        return torch.cat([heating, floored], -1)

    def rollout(self, data: Windows) -> Tensor:
        is_split, h = self.options.scheme == "split", self.days / self.options.substeps
        g, u = (
            (given[:, :-1] + given[:, 1:]) / 2 if is_split else given[:, :-1]
            for given in (data.advection, data.surface)
        )
        x, states = data.states[:, 0], []
        for step in range(g.shape[1]):
            for _ in range(self.options.substeps):
                advected = x + h * g[:, step]
                f = self.tendency(advected if is_split else x, u[:, step])
                x = advected + h * self.limited(f, advected, h)
            states.append(x)
        return torch.stack(states, 1)

    def loss(self, data: Windows, mode: str) -> Tensor:
        error = (self.rollout(data) - data.states[:, 1:]).unflatten(-1, (2, self.levels))
        if mode == "uwnet":
            error = torch.cat([torch.zeros_like(error[:, :1]), error], 1)
            return (self.mass * error.abs() / self.variance[:, None]).mean()
        size = (error**2 if mode == "mse" else error.abs()) @ (self.mass / self.mass.sum())
        return (
            size / {"mad": self.variance.sqrt(), "mse": self.variance, "raw_mad": 1}[mode]
        ).mean()
