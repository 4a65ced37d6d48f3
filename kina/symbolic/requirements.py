"""Where a call finds its run-time sizes, and what it must check of them."""

from typing import Any, NamedTuple

from kina.symbolic.parsing import parse_size
from kina.symbolic.polynomial import Size, variable


class Requirement(NamedTuple):
    """What a build with fixed sizes checks. It holds if `margin` is not negative."""

    margin: Size
    message: str
    where: str
    """As `file:line:column`."""

    @property
    def refusal(self) -> str:
        """What follows the values of the sizes in its error."""
        broken = f"which breaks a requirement at {self.where}:" if self.where else "but"
        return f", {broken} {self.message}"


class RunTimeSizes(NamedTuple):
    sources: dict[str, tuple[int, int]]
    """For each variable, the parameter leaf and its axis that give the value."""
    requirements: tuple[Requirement, ...] = ()
    """In order: one may divide by what an earlier one found to be positive."""
    may_be_empty: tuple[str, ...] = ()
    """Variables that are not checked to be positive, of tensors that the export only copies."""

    @property
    def checks(self) -> list[Requirement]:
        """All that a call checks of the variables, in order."""
        least = "a run-time size is at least 1"
        positive = (name for name in self.sources if name not in self.may_be_empty)
        return [*(Requirement(variable(v) - 1, least, "") for v in positive), *self.requirements]

    def to_json(self) -> dict[str, Any]:
        requirements = [(str(margin), *texts) for margin, *texts in self.requirements]
        optional = {"may_be_empty": self.may_be_empty} if self.may_be_empty else {}
        return {"sources": self.sources, "requirements": requirements, **optional}

    @staticmethod
    def from_json(data: dict[str, Any]) -> "RunTimeSizes":
        return RunTimeSizes(
            {name: (leaf, axis) for name, (leaf, axis) in data["sources"].items()},
            tuple(Requirement(parse_size(text), *rest) for text, *rest in data["requirements"]),
            tuple(data.get("may_be_empty", ())),
        )
