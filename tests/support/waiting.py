import asyncio
import inspect


async def eventually(condition):
    """Wait for what gives no signal, such as another process's work. Returns its value."""
    while True:
        value = condition()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        await asyncio.sleep(0.02)
