"""The cards that can be simulated, as the CUDA runtime describes them."""

from typing import NamedTuple


class Card(NamedTuple):
    """`runtime.c` gets each field as a macro. Sizes are in bytes, and clocks in kHz."""

    name: str
    major: int
    minor: int
    memory: int
    processors: int
    threads_per_processor: int
    blocks_per_processor: int
    shared_per_block: int
    shared_per_processor: int
    l2_cache: int
    bus_width: int
    clock: int
    memory_clock: int

    @property
    def architecture(self) -> str:
        return f"sm_{self.major}{self.minor}"


CARDS = {
    "h100": Card(
        name="Simulated NVIDIA H100",
        major=9,
        minor=0,
        memory=80 << 30,
        processors=132,
        threads_per_processor=2048,
        blocks_per_processor=32,
        shared_per_block=227 << 10,
        shared_per_processor=228 << 10,
        l2_cache=50 << 20,
        bus_width=5120,
        clock=1_980_000,
        memory_clock=2_619_000,
    ),
    "t4": Card(
        name="Simulated Tesla T4",
        major=7,
        minor=5,
        memory=15 << 30,  # what error correction leaves of its 16 GiB
        processors=40,
        threads_per_processor=1024,
        blocks_per_processor=16,
        shared_per_block=64 << 10,
        shared_per_processor=64 << 10,
        l2_cache=4 << 20,
        bus_width=256,
        clock=1_590_000,
        memory_clock=5_001_000,
    ),
}
DEFAULT_CARD = "h100"
