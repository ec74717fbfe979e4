"""What a scenario reports, and the table of it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    scenario: str
    subject: str
    measured: str
    passed: bool
    known_miss: bool = False
    """It misses the target for a reason outside this project, and is no worse than it is known to be."""

    @property
    def failed(self):
        return not (self.passed or self.known_miss)

    @property
    def row(self):
        verdict = "ok" if self.passed else "**misses the target**" if self.known_miss else "**failed**"
        return f"| {self.scenario} | {self.subject} | {self.measured} | {verdict} |"


def table(findings):
    return "\n".join(["| Scenario | On | Measured | Check |", "|---|---|---|---|", *(each.row for each in findings)])
