"""Symbolic dimensions."""

import pytest

from engines.graph.tensor_spec import SymbolicDim


@pytest.mark.parametrize(("text", "at_6"), [("height", 6), ("4*height", 24), ("height/2", 3), ("3*height/2", 9)])
def test_symbolic_dim_round_trips_through_text(text, at_6):
    side = SymbolicDim.parse(text)
    assert (str(side), side.evaluate(6)) == (text, at_6)
