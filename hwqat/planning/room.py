"""How much memory a run has on its device and on the host, and refusing a run that needs more."""

from dataclasses import dataclass
from math import ceil, inf

from hwqat import host
from hwqat.config.schema import MakingConfig
from hwqat.distributed import collectives, world
from hwqat.errors import UserError
from hwqat.kernels.device import HOST, host_memory
from hwqat.planning.context import RunContext

DOUBT = 1.25  # an estimate may be this much too high, and swap may help
ASKED, CONTAINER = "max_memory is", "the container allows"


@dataclass(frozen=True)
class Room:
    """The bytes that one rank may hold in one memory."""

    size: float
    origin: str
    """Words that say where the size comes from."""
    process: int = 0
    """The bytes that are gone before the run starts."""
    is_device: bool = True

    @classmethod
    def on_device(cls, config: MakingConfig, run: RunContext) -> "Room":
        """Return the device's room, which is for all that the run holds if its memory is the host's."""
        run.context.memory.release()
        stats, is_shared = run.context.backend.memory_stats(), run.context.backend.shares_host_memory
        has = (stats.free + (stats.reserved or 0) if stats.free is not None else stats.total) or inf
        process = (stats.allocated or 0) if run.context.device == HOST else _process_bytes() * is_shared
        if is_shared and run.context.device != HOST:
            has = min(has + process, host.memory_bytes())
        origin = CONTAINER if is_shared and has == host.memory_limit() < inf else "the device has"
        if config.max_memory and config.max_memory > has:
            run.log.note(f"max_memory is more than the {gigabytes(has)} that {origin}.")
        size = config.max_memory or has / (world.local_size() if is_shared else 1)
        return cls._agreed(size, ASKED if config.max_memory else origin, process, True)

    @classmethod
    def on_host(cls, run: RunContext) -> "Room":
        """Return the host's room, which has no end if the device's counts for both."""
        if run.context.backend.shares_host_memory:
            return cls(inf, "", is_device=False)
        origin = CONTAINER if host.memory_limit() < inf else "the host has"
        return cls._agreed(host.memory_bytes() / world.local_size(), origin, _process_bytes(), False)

    @classmethod
    def _agreed(cls, size: float, origin: str, process: int, is_device: bool) -> "Room":
        """Return the smallest of the ranks' rooms, since all must choose alike."""
        sizes, origins, processes = zip(*sorted(collectives.gather((size, origin, process))), strict=True)
        return cls(sizes[0], origins[0], max(processes), is_device)

    @property
    def left(self) -> float:
        return self.size - self.process

    @property
    def limit(self) -> float:
        """The most that a run is let start with. A container kills the process that outgrows it."""
        return self.size if self.origin in (ASKED, CONTAINER) else DOUBT * self.size

    def __str__(self) -> str:
        return f"{self.origin} {gigabytes(self.size)}"

    def describe(self, needed: float) -> str:
        whose = " a device" if self.is_device else " a rank" * (world.local_size() > 1)
        return f"about {needed / 1e9:.1f}{f' of {self.size / 1e9:.1f}' * (self.size < inf)} GB{whose}"

    def refuse_unless_it_holds(self, needed: float, advice: str, run: RunContext) -> None:
        """Refuse the run. A dry run may be for another machine, so only `max_memory` refuses that."""
        where = "" if self.is_device else " on the host"
        if needed > self.limit and (self.origin == ASKED or not run.is_dry):
            enough = f"max_memory={ceil(needed / 1e8) / 10}GB lets it start." * self.is_device
            cause = f"The run needs about {gigabytes(needed)}{where}, and {self}."
            raise UserError(" ".join(f"{cause} {advice} {enough}".split()))
        if needed > self.size:
            run.log.note(f"The run may not fit{where}. {advice}".strip())


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e8 else f"{size / 1e6:.1f} MB"


def _process_bytes() -> int:
    return host_memory().backend.memory_stats().allocated or 0
