"""Seed, save and restore each rank's random generators, for what a user's model draws."""

import torch

from recpatch.distributed.collectives import stack_over_ranks
from recpatch.distributed.world import World


def seed_ranks_apart(seed: int, step: int, world: World) -> None:
    """With one seed, all ranks would draw the same noise for their rows."""
    torch.manual_seed((seed + 1 + world.rank + (step << 24)) % 2**63)


def gather(world: World) -> dict[str, torch.Tensor]:
    """Return all ranks' states, by device type. Every rank must call this."""
    return {
        device_type: stack_over_ranks(generator.get_state(), world.control)
        for device_type, generator in _generators(world).items()
    }


def restore(states: dict[str, torch.Tensor], world: World) -> None:
    """Restore what `gather` returned, if that was on as many ranks."""
    for device_type, generator in _generators(world).items():
        if len(states.get(device_type, ())) == world.size:
            generator.set_state(states[device_type][world.rank].clone())


def _generators(world: World) -> dict[str, torch.Generator]:
    generators = {"cpu": torch.default_generator}
    if world.device.type == "cuda":
        generators["cuda"] = torch.cuda.default_generators[world.device.index]
    return generators
