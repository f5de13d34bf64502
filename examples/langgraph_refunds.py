"""A LangGraph graph whose interrupt becomes a question:

    pip install langgraph langgraph-checkpoint-sqlite
    a2ad serve examples/langgraph_refunds.py

LangGraph keeps the graph's place, in a thread named after the task, and a2ad keeps the task, so
the answer may come after a restart. Replicas need a checkpointer that they share.
"""

from typing import TypedDict

from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

from a2ad import Agent, InputRequired, Run


class Refund(TypedDict, total=False):
    order: str
    approved: bool
    result: str


def approve(state: Refund) -> Refund:
    answer = interrupt(f"Refund {state['order']}? Say yes or no.")
    return {"approved": answer.strip(" .!\n").lower() in ("yes", "y")}


def settle(state: Refund) -> Refund:
    return {"result": f"{state['order']} is {'' if state['approved'] else 'not '}refunded."}


graph = StateGraph(Refund).add_sequence([approve, settle]).add_edge(START, "approve")

agent = Agent("Refunds", "Refunds an order once that is approved.")


@agent.skill(examples=["Order 1234"])
async def refund(run: Run) -> str:
    """Refund the order that the message names."""
    given = {"order": run.text} if len(run.history) == 1 else Command(resume=run.text)
    async with AsyncSqliteSaver.from_conn_string("refunds.db") as checkpoints:
        thread = {"configurable": {"thread_id": run.task_id}}
        state = await graph.compile(checkpoints).ainvoke(given, thread)
    if interrupts := state.get("__interrupt__"):
        raise InputRequired(interrupts[0].value)
    return state["result"]
