"""What a run tells its user that it will do."""

from hwqat.terminal import say


class PlanLog:
    """Each part of a run writes its decisions here, and none acts on another's.

    A gap that only costs speed becomes a `note`. One that would change the result is a `UserError`.
    """

    def __init__(self, shown: bool = False) -> None:
        self.decisions: dict[str, str] = {}
        self.notes: list[str] = []
        self._shown = shown

    def decide(self, topic: str, decision: str) -> None:
        self.decisions[topic] = decision

    def note(self, line: str) -> None:
        """Tell the user once: with the plan, or at once if that has been shown."""
        if line not in self.notes:
            self.notes.append(line)
            if self._shown:
                say(f"Note: {line}")

    def show(self) -> str:
        self._shown = True
        width = max(map(len, self.decisions)) + 2
        lines = [f"{topic:<{width}}{decision}" for topic, decision in self.decisions.items()]
        table = "\n".join("  " + line.replace("\n", "\n  " + " " * width) for line in lines)
        return "\n".join(["Plan", table, *(f"Note: {line}" for line in self.notes)])

    def for_report(self) -> dict[str, object]:
        return {"decisions": self.decisions, "notes": self.notes}
