"""Streams a chat model's reply, from any OpenAI-compatible endpoint:

    OPENAI_BASE_URL=http://127.0.0.1:11434/v1 OPENAI_MODEL=llama3.2 a2ad serve examples/llm.py

OPENAI_API_KEY is sent if it is set. Messages with one context id form one conversation.
"""

import json
import os
from collections.abc import AsyncIterator

import aiohttp

from a2ad import Agent, Run

agent = Agent("Assistant", "Answers with a language model.")

URL = os.environ["OPENAI_BASE_URL"].rstrip("/") + "/chat/completions"
MODEL = os.environ["OPENAI_MODEL"]
HEADERS = {"Authorization": f"Bearer {key}"} if (key := os.environ.get("OPENAI_API_KEY")) else {}
TIMEOUT = aiohttp.ClientTimeout(sock_connect=10, sock_read=300)


async def complete(messages: list[dict[str, str]]) -> AsyncIterator[str]:
    body = {"model": MODEL, "messages": messages, "stream": True}
    async with aiohttp.request("POST", URL, json=body, headers=HEADERS, timeout=TIMEOUT) as reply:
        reply.raise_for_status()
        async for line in reply.content:
            if not line.startswith(b"data:"):
                continue
            if (data := line.removeprefix(b"data:").strip()) == b"[DONE]":
                return
            for choice in json.loads(data)["choices"]:
                if token := choice["delta"].get("content"):
                    yield token
    raise ConnectionError("the model's reply was cut off")


@agent.skill(input_modes=["text/plain"], output_modes=["text/plain"])
async def chat(run: Run) -> None:
    """Answer a question, remembering the conversation so far."""
    messages = []
    for earlier in await run.earlier_tasks():
        if earlier.state == "COMPLETED":
            asked = "\n".join(part.text for part in earlier.proto.history[0].parts)
            messages.append({"role": "user", "content": asked})
            messages.append({"role": "assistant", "content": earlier.text})
    async with run.artifact("reply") as out:
        async for token in complete([*messages, {"role": "user", "content": run.text}]):
            await out.write(token)
