"""What a check of several backends found."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["passed", "failed", "unsupported", "unavailable", "expected failure", "stale"]


@dataclass(frozen=True)
class Target:
    """A backend to check."""

    name: str
    simulated: bool = False
    required: bool = True
    """Whether its absence fails the check."""
    absence: str = ""
    """Why it cannot be checked on this machine."""

    @property
    def label(self) -> str:
        return f"{self.name} (simulated)" if self.simulated else self.name


@dataclass(frozen=True)
class Result:
    group: str
    """The test module, such as `hooks` or `recipes`."""
    check: str
    """The test and its parameters, such as `recipe[qat]`."""
    status: Status
    reason: str = ""
    details: str = ""
    seconds: float = 0.0


@dataclass(frozen=True)
class Column:
    target: Target
    results: tuple[Result, ...]

    def fails(self, result: Result) -> bool:
        return result.status in ("failed", "stale") or (
            result.status == "unavailable" and self.target.required
        )

    @property
    def passed(self) -> bool:
        return not any(map(self.fails, self.results))
