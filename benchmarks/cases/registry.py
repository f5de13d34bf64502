"""Every case, by name."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple


class Case(NamedTuple):
    suite: str
    run: Callable
    needs: str | None


CASES: dict[str, Case] = {}


def case(suite, name, *variants, needs=None):
    """Register `function(bench)`; with variants, `function(bench, variant)` as `name-variant`.

    `needs` is a contender without which the case has nothing to do.
    """

    def register(function):
        if not variants:
            CASES[name] = Case(suite, function, needs)
        for variant in variants:
            CASES[f"{name}-{variant}"] = Case(suite, partial(_run, function, variant), needs)
        return function

    return register


def _run(function, variant, bench):
    return function(bench, variant)
