"""The short form of `make chaos`, and proof that its checker can fail."""

import pytest

from tests.chaos.trial import run_trial
from tests.support.postgres import HOW_TO_INSTALL, find_binaries, need

pytestmark = pytest.mark.interop


@pytest.fixture(autouse=True)
def _needs_postgres():
    need(find_binaries(), HOW_TO_INSTALL)


async def test_the_guarantees_hold_through_one_fault_of_each_kind(tmp_path):
    report = await run_trial(tmp_path, seed=1, tasks=300, rounds=1)
    assert report.violations == []
    assert report.states.total() == 300
    assert report.takeovers > 0


async def test_the_checker_catches_a_build_without_fencing(tmp_path):
    # Which of them break, and whether any does in one trial, depends on timing.
    broken = {"terminal state changed", "recorded step run twice", "question answered twice"}
    for seed in (1, 2, 3):
        (folder := tmp_path / str(seed)).mkdir()
        report = await run_trial(folder, seed=seed, tasks=300, rounds=1, settle=8, fencing=False)
        if broken & {violation.kind for violation in report.violations}:
            return
    pytest.fail(f"Three trials broke none of {broken}")
