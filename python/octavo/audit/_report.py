"""What an audit finds."""

from dataclasses import dataclass, field
from enum import StrEnum


class Verdict(StrEnum):
    SAFE = "safe"
    FAULT = "fault"
    UNKNOWN = "could not judge"
    ABSENT = "not applicable"
    SKIPPED = "skipped"


EXIT_CODES = {Verdict.SAFE: 0, Verdict.FAULT: 1, Verdict.UNKNOWN: 2}


class Unjudged(Exception):
    """The call gave no answer that could be called right or wrong."""


class Absent(Unjudged):
    """The function lacks an optional feature."""


@dataclass(frozen=True)
class Finding:
    probe: str
    verdict: Verdict
    detail: str = ""
    input: dict[str, object] | None = None


@dataclass
class Report:
    target: str
    operation: str | None = None
    arrays: str | None = None
    probes: list[Finding] = field(default_factory=list)
    error: str | None = None  # Why no probe could run.

    @property
    def verdict(self) -> Verdict:
        verdicts = {finding.verdict for finding in self.probes}
        if Verdict.FAULT in verdicts:
            return Verdict.FAULT
        is_clear = Verdict.SAFE in verdicts and Verdict.UNKNOWN not in verdicts and not self.error
        return Verdict.SAFE if is_clear else Verdict.UNKNOWN
