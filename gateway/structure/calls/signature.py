"""What a parser must know of a tool's parameters."""

from dataclasses import dataclass, field

from trunkline.gateway.structure.schema.model import Schema
from trunkline.gateway.structure.schema.shapes import Schemas


@dataclass
class Parameter:
    """Between tags a string is written bare and any other value coded; the schema tells which."""

    bare: bool = False
    coded: list[Schemas] = field(default_factory=list)


@dataclass
class Signature:
    unheld: Schema | None = None  # the tool's schema, if its grammar does not hold all of it
    parameters: dict[str, Parameter] = field(default_factory=dict)
    extra: Parameter = field(default_factory=Parameter)
