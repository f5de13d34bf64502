"""Damage to bytes, and examples for tests that need a running loop."""

from hypothesis import given
from hypothesis import strategies as st

from tests.support.json_strategies import quick


@st.composite
def spliced(draw, encoded):
    start = draw(st.integers(0, len(encoded)))
    return (
        encoded[:start] + draw(st.binary(max_size=3)) + encoded[start + draw(st.integers(0, 2)) :]
    )


def drawn(strategy, count):
    examples = []

    @quick(count)
    @given(strategy)
    def keep(example):
        examples.append(example)

    keep()
    return examples
