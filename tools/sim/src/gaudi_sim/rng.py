"""The device's random numbers: the generator behind `torch.hpu.random`, and each compiled graph's own."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

_OTHER_STREAM = 0x5BD1E995  # so that a seed gives other numbers than on the CPU, as it does on a card

_generator = torch.Generator()


class GraphSeeds:
    """A compiled graph draws its seed once, from the CPU's generator, and then counts. No saved state holds either."""

    def __init__(self) -> None:
        self.drawn: dict[Hashable, tuple[int, int]] = {}
        """Each graph's seed and count. Only `torch.manual_seed` clears them."""
        self.running: Hashable | None = None
        self.given: int | None = None
        """The seed of an op that is saved for, or replayed in, a backward pass."""

    def next(self) -> int:
        seed, count = self.drawn.get(self.running) or (int(torch.randint(2**31 - 1, (), device="cpu")), 0)
        self.drawn[self.running] = seed, count + 1
        return hash((seed, count)) % 2**63


graph_seeds = GraphSeeds()


@contextmanager
def device_stream() -> Iterator[None]:
    """CPU kernels draw the device's numbers inside this."""
    generator = _generator
    if graph_seeds.running is not None:
        generator = torch.Generator().manual_seed(graph_seeds.given or graph_seeds.next())
    host_state = torch.default_generator.get_state()
    torch.default_generator.set_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.default_generator.get_state())
        torch.default_generator.set_state(host_state)


def manual_seed(seed: int) -> None:
    _generator.manual_seed((int(seed) % 2**64) ^ _OTHER_STREAM)


def initial_seed() -> int:
    return _generator.initial_seed() ^ _OTHER_STREAM


def get_rng_state(device: int | str | torch.device = "hpu") -> Tensor:
    check_index(device)
    return _generator.get_state()


def set_rng_state(new_state: Tensor, device: int | str | torch.device = "hpu") -> None:
    check_index(device)
    _generator.set_state(new_state)


def get_rng_state_all() -> list[Tensor]:
    return [get_rng_state()]


def set_rng_state_all(new_states: Sequence[Tensor]) -> None:
    if len(new_states) != 1:
        raise RuntimeError(f"A process has one HPU generator, but {len(new_states)} states were given")
    set_rng_state(new_states[0])


def check_index(device: int | str | torch.device) -> None:
    index = device if isinstance(device, int) else torch.device(device).index
    if index not in (None, 0):
        raise RuntimeError(f"There is no hpu:{index}. A process drives one card: write torch.device('hpu')")


manual_seed(torch.initial_seed())
