"""Has a paper summarised by the writer, on another server:

    a2ad serve examples/writer.py
    a2ad serve examples/researcher.py --port 8001 --grpc-port 50052 --store researcher.db

It shows delegation: the writer's question comes up to the caller, the answer goes down, and the
summary is streamed through.
"""

import os

from a2ad import Agent, Rejected, Run
from a2ad.client import TaskFailed

agent = Agent("Researcher", "Turns a paper into a briefing.")

WRITER = os.environ.get("WRITER_URL", "http://127.0.0.1:8000")


@agent.skill(durable=True, input_modes=["application/pdf", "text/plain"])
async def brief(run: Run) -> dict:
    """Summarise the attached PDF, and say what was read."""
    if not run.files:
        raise Rejected("Attach the paper as a PDF.")
    await run.status("Handing the paper to the writer")
    try:
        summary = await run.delegate(WRITER, *run.files, stream=True)
    except TaskFailed as failure:
        raise Rejected(f"The writer could not do it: {failure.task.note}") from failure
    return {"sources": [file.name for file in run.files], "points": len(summary.text.splitlines())}
