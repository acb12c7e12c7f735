import asyncio
import inspect
import time


async def eventually(condition, timeout=20):
    """The timeout only ends a failing test. Nothing here measures speed."""
    deadline = time.monotonic() + timeout
    while True:
        result = condition()
        if result := await result if inspect.isawaitable(result) else result:
            return result
        assert time.monotonic() < deadline, f"never true: {inspect.getsource(condition).strip()}"
        await asyncio.sleep(0.01)
