"""`make chaos`: replicas on a throwaway PostgreSQL under faults, and a verdict."""

import argparse
import asyncio
import os
import secrets
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

os.environ.setdefault("GRPC_VERBOSITY", "ERROR")

from tests.chaos.trial import run_trial


def listed(counts):
    return ", ".join(f"{count} {name}" for name, count in counts.most_common())


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    parser.add_argument("--tasks", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=6, help="each has one fault of every kind")
    parser.add_argument(
        "--settle", type=float, default=60, help="seconds for the last tasks to end"
    )
    parser.add_argument(
        "--no-fencing", dest="fencing", action="store_false", help="show that the checker notices"
    )
    options = parser.parse_args()
    if not 0 < options.rounds * 10 <= options.tasks:
        parser.error("give at least one round, and ten tasks for each")
    print(f"Seed {options.seed}: {options.tasks} tasks, {options.rounds} rounds", flush=True)

    folder = Path(tempfile.mkdtemp(prefix="a2ad-chaos-"))
    report = asyncio.run(run_trial(folder, **vars(options)))
    print(f"Faults: {listed(report.faults)}")
    print(f"Skills: {listed(report.skills)}")
    print(f"Tasks: {listed(report.states)}; {report.takeovers} taken from dead replicas")
    print(f"Checked: {report.events} streamed events, {report.webhook_calls} webhook calls")
    print(f"Dead letters: {report.dead_letters} steps of unknown outcome")
    for violation in report.violations[:20]:
        print(f"  {violation.kind}: {violation.detail}")
    if report.violations:
        kinds = Counter(violation.kind for violation in report.violations)
        sys.exit(f"Violations: {listed(kinds)}. Logs are in {folder}")
    shutil.rmtree(folder)
    print("No violations")


main()
