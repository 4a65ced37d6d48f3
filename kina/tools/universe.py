"""Gives stock `xdsl-opt` the `kina` dialect and its passes, through an entry point."""

from xdsl.universe import Universe

from kina.compiler.pipeline import all_passes
from kina.dialects.kina import Kina
from kina.dialects.plan import Plan

UNIVERSE = Universe(
    all_dialects={each.name: lambda each=each: each for each in (Kina, Plan)},
    all_passes={each.name: lambda each=each: each for each in all_passes()},
)
