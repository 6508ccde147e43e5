"""Write tests/reference/physics: random columns in four layouts, and PyTorch's answers in f64."""

import json
from dataclasses import asdict
from pathlib import Path

import netCDF4
import numpy as np
import torch
from torch import Tensor
from torch_physics import CP, DAY, Options, Physics, Windows

OUT = Path(__file__).parent.parent / "tests" / "reference" / "physics"
COLUMNS, TIMES, LEVELS, SECONDS = 3, 20, 5, 10800.0
PRESSURE = [950.0, 850.0, 650.0, 450.0, 250.0]
CASES = [
    ("mad", Options(6)),
    ("mse", Options(6, skip=False, normalization="level", limiter="floor", substeps=2)),
    ("uwnet", Options(6, output_scale=(1.7, 3.0), input_levels=(4, 2), scheme="euler")),
    ("raw_mad", Options(6, relaxation_days=5.0, limiter="off")),
]


def columns() -> Windows:
    """The top level is so dry that the limiter has work to do."""
    mean = torch.tensor([300.0, 305, 315, 328, 342, 15, 11, 5, 1.5, 0.05])
    size = torch.tensor([0.5] * LEVELS + [0.4, 0.3, 0.2, 0.05, 0.002])
    states = mean + size * torch.randn(COLUMNS, TIMES, 2 * LEVELS).cumsum(1)
    advection = 5 * size * torch.randn(COLUMNS, TIMES, 2 * LEVELS)
    surface = torch.tensor([40.0, 250, 1200]) * torch.rand(COLUMNS, TIMES, 3)
    mass = torch.tensor([100.0, 150, 200, 200, 200]).double() * 100 / 9.81
    return Windows(states.double(), advection.double(), surface.double(), mass, SECONDS / DAY)


def write_archives(data: Windows) -> None:
    states, advection, surface = (x.numpy() for x in (data.states, data.advection, data.surface))
    si = np.repeat([CP, 1e-3], LEVELS)
    np.savez_compressed(
        OUT / "si.npz",
        initial=states[:, 0] * si,
        target=states * si,
        advection=advection * si / DAY,
        surface=surface,
        source=np.array([0, 0, 7]),
        layer_mass=data.mass.numpy()[None],
        dt_seconds=SECONDS,
    )
    np.savez(
        OUT / "per_step.npz",
        initial=states[:, 0].astype("f4"),
        target=np.asfortranarray(states[:, 1:].astype("f4")),
        advection=((advection[:, 1:] + advection[:, :-1]) / 2 / DAY).astype("f4"),
        surface=((surface[:, 1:] + surface[:, :-1]) / 2).astype(">f4"),
        layer_mass=data.mass.numpy().astype("f4"),
        dt_seconds=10800,
    )


def write_netcdf(data: Windows, file_name: str, kind: str) -> None:
    """As a weather model might write it: top first, in SI, with downward fluxes."""
    s, q, heating, moistening = (
        half.flip(-1).permute(1, 2, 0).numpy()
        for whole in (data.states, data.advection)
        for half in whole.chunk(2, -1)
    )
    sensible, latent, sun = data.surface.permute(2, 1, 0).numpy()
    profile, flat = ("t", "plev", "cell"), ("t", "cell")
    with netCDF4.Dataset(OUT / file_name, "w", format=kind) as file:
        times = None if kind == "NETCDF4" else TIMES
        for name, size in zip(profile, (times, LEVELS, COLUMNS), strict=True):
            file.createDimension(name, size)
        for name, axes, units, values in [
            ("t", ("t",), "hours since 2000-01-01", 3.0 * np.arange(TIMES)),
            ("plev", ("plev",), "Pa", 100 * np.array(PRESSURE[::-1])),
            ("dse", profile, "J kg-1", s * CP),
            ("hus", profile, "1", q / 1e3),
            ("tend_h", profile, "K s-1", heating / DAY / 4),
            ("tend_v", profile, "W/kg", heating / DAY * CP * 3 / 4),
            ("q_out", profile, "kg kg**-1 s**-1", -moistening / 1e3 / DAY),
            ("sshf", flat, "W m**-2", -sensible),
            ("slhf", flat, "W m**-2", -latent),
            ("rsdt", flat[::-1], None, sun.T),
        ]:
            variable = file.createVariable(name, "f8", axes, zlib=True)
            variable[:] = values
            if units:
                variable.units = units


def listed(values: Tensor) -> list[float]:
    return [float(f"{value:.9g}") for value in values.flatten().tolist()]


def answers(data: Windows, mode: str, options: Options) -> dict[str, object]:
    physics = Physics(data, options)
    parameters = list(physics.layers.parameters())
    for parameter in parameters:
        parameter.data = (0.15 * torch.randn(parameter.shape)).double()
    loss = physics.loss(data, mode)
    loss.backward()
    x, surface, (state, mean_surface) = (
        data.states[:, 0],
        data.surface[:, 0],
        physics.mean.split(10),
    )
    jacobian = torch.autograd.functional.jacobian(
        lambda x: physics.tendency(x, mean_surface), state
    )
    return {
        "model": asdict(options),
        "mode": mode,
        "parameters": listed(torch.cat([parameter.flatten() for parameter in parameters])),
        "loss": loss.item(),
        "gradient": listed(torch.cat([parameter.grad.flatten() for parameter in parameters])),
        "change": listed(physics.rollout(data)[:, -1] - x),
        "tendency": listed(physics.limited(physics.tendency(x, surface), x, data.days)),
        "jacobian": listed(jacobian),
    }


def main() -> None:
    torch.manual_seed(0)
    OUT.mkdir(exist_ok=True)
    data = columns()
    write_archives(data)
    write_netcdf(data, "model.nc", "NETCDF4")
    write_netcdf(data, "classic.nc", "NETCDF3_CLASSIC")
    (OUT / "expected.json").write_text(json.dumps([answers(data, *case) for case in CASES]) + "\n")


if __name__ == "__main__":
    main()
