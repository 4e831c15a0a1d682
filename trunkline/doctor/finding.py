"""One line of the doctor's report."""

import textwrap
from typing import Literal, NamedTuple

GIB = 2**30


class Finding(NamedTuple):
    level: Literal["ok", "warning", "FAILED"]  # a warning's server can start
    topic: str
    fact: str
    advice: str = ""

    def __str__(self) -> str:
        lines = [f"{self.level:<8}{self.topic:<14}{self.fact}"]
        if self.advice:
            lines.append(textwrap.indent(self.advice, " " * 22))
        return "\n".join(lines)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__
