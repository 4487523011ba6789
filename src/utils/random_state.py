"""Seeding, and capturing the state of random generators."""

import hashlib
import os
import pickle
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ..errors import MisconfigurationException
from .messages import rank_zero_info

_MAX_SEED = 2**32 - 1
_TWISTER_WORDS = 624


def seed_everything(seed: int | None = None, workers: bool = False, verbose: bool = True) -> int:
    """Seed torch, NumPy and `random`, and return the seed.

    Args:
        seed: From 0 to 2**32 - 1. The default is the `PL_GLOBAL_SEED` environment variable, or else 0.
        workers: Whether the loader workers of different ranks get different random streams in every kind of loader.
        verbose: Whether to print the seed.
    """
    given = os.environ.get("PL_GLOBAL_SEED", 0) if seed is None else seed
    try:
        seed = int(given)
    except (TypeError, ValueError):
        seed = -1
    if not 0 <= seed <= _MAX_SEED:
        raise MisconfigurationException(f"The seed {given!r} is not valid. Use a whole number from 0 to {_MAX_SEED}.")
    # Processes started later, and code written for Lightning, read these.
    os.environ.update(PL_GLOBAL_SEED=str(seed), PL_SEED_WORKERS=str(int(workers)))
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
    if verbose:
        rank_zero_info(f"Using seed {seed}")
    return seed


def mix(*parts: object) -> int:
    """A 32-bit seed from any values, the same in every process."""
    return int.from_bytes(hashlib.blake2s(repr(parts).encode(), digest_size=4).digest(), "little")


def seed_each(for_torch: int, for_python: int, for_numpy: int) -> None:
    """Seed the host's global generators."""
    torch.default_generator.manual_seed(for_torch)
    random.seed(for_python)
    np.random.seed(for_numpy)


def seed_all(*parts: object) -> None:
    """Seed the host's global generators from any values."""
    seed_each(mix("torch", *parts), mix("python", *parts), mix("numpy", *parts))


def is_generator(value: object) -> bool:
    """Whether `value` is a random generator whose state `RandomState` can capture."""
    kinds = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
    return isinstance(value, kinds) and not isinstance(value, random.SystemRandom)


def generators_in(*owners: Any) -> list[Any]:
    """The random generators that these objects hold as attributes."""
    held = (value for owner in owners for value in getattr(owner, "__dict__", {}).values())
    return list({id(value): value for value in held if is_generator(value)}.values())


def generator_state(generator: Any) -> Any:
    """The state of a generator of torch, NumPy or `random`."""
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if hasattr(generator, "getstate"):
        return generator.getstate()
    if hasattr(generator, "get_state"):
        return generator.get_state(legacy=False)
    return generator.bit_generator.state


def _set_state(generator: Any, state: Any) -> None:
    if hasattr(generator, "setstate"):
        generator.setstate(state)
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state


def _packed(state: Any) -> Any:
    """The state in types that any `torch.load` reads. Long tables become tensors, as pickling each int is slow."""
    if isinstance(state, dict):
        return {key: _packed(value) for key, value in state.items()}
    if isinstance(state, tuple | np.ndarray) and len(state) >= _TWISTER_WORDS:
        return {"table": torch.from_numpy(np.array(state, dtype=np.int64))}
    if isinstance(state, tuple):
        return tuple(map(_packed, state))
    if isinstance(state, np.ndarray):
        return state.tolist()
    return state


def _unpacked(state: Any) -> Any:
    if isinstance(state, dict):
        if "table" in state:
            return tuple(state["table"].tolist())
        return {k: _unpacked(v) for k, v in state.items()}
    if isinstance(state, tuple):
        return tuple(map(_unpacked, state))
    return state


def _as_bytes(state: Any) -> bytes:
    if isinstance(state, torch.Tensor):
        return state.numpy().tobytes()
    return pickle.dumps(state)


class RandomState:
    """The state, at one moment, of the global generators on the host and of any `own` ones."""

    def __init__(self, own: Sequence[Any] = (), device: torch.device | None = None) -> None:
        self._states = [generator_state(generator) for generator in (torch.default_generator, random, np.random, *own)]
        on_device = device is not None and device.type != "cpu"
        if device and on_device:
            self._device_states = {device.type: _device_module(device).get_rng_state(device)}
        else:
            self._device_states = {}

    def restore(
        self, own: Sequence[Any] = (), device: torch.device | None = None, unless_as_in: "RandomState | None" = None
    ) -> None:
        """Put the generators back to this state, leaving out those for which `unless_as_in` has the same."""
        generators = (torch.default_generator, random, np.random, *(own if len(own) == len(self._states) - 3 else ()))
        for place, (generator, state) in enumerate(zip(generators, self._states, strict=False)):
            if unless_as_in is None or _as_bytes(state) != _as_bytes(unless_as_in._states[place]):
                _set_state(generator, state)
        if device is not None and device.type in self._device_states:
            _device_module(device).set_rng_state(self._device_states[device.type], device)

    def state_dict(self) -> dict[str, Any]:
        """This state as plain values and tensors."""
        return {"host": [_packed(state) for state in self._states], "device": self._device_states}

    @classmethod
    def from_state_dict(cls, state_dict: dict[str, Any]) -> "RandomState":
        """The inverse of `state_dict`."""
        state = cls.__new__(cls)
        state._states = list(map(_unpacked, state_dict["host"]))
        state._device_states = state_dict["device"]
        return state


def _device_module(device: torch.device) -> Any:
    return torch.get_device_module(device.type)


@contextmanager
def isolate_rng(include_cuda: bool = True) -> Iterator[None]:
    """Leave the global generators as they were before the block."""
    on_cuda = include_cuda and torch.cuda.is_initialized()
    device = torch.device("cuda", torch.cuda.current_device()) if on_cuda else None
    before = RandomState(device=device)
    try:
        yield
    finally:
        before.restore(device=device)
