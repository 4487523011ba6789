"""Random numbers for what ranks split between them. For all else, those ranks have to draw the same ones."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def own_random_stream(rank: int) -> Iterator[None]:
    """Parts need masks of their own, and use up different amounts. The shared stream moves on alike on all ranks."""
    generators = [torch.default_generator]
    if torch.cuda.is_initialized():
        generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
    shared = [each.get_state() for each in generators]
    seeds = [zlib.crc32(state.numpy().data) for state in shared]
    forked = [
        each.manual_seed((seed + rank + 1) % 2**32).get_state() for each, seed in zip(generators, seeds, strict=True)
    ]
    try:
        yield
    finally:
        for generator, before, start in zip(generators, shared, forked, strict=True):
            was_used = not torch.equal(generator.get_state(), start)
            generator.set_state(before)
            if was_used:
                torch.rand(1, generator=generator, device=generator.device)
