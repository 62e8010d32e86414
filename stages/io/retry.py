"""Retries with exponential back-off."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from typing import TypeVar

from stages.core.errors import RowError

T = TypeVar("T")


async def with_retries(attempt: Callable[[], Awaitable[T]], retries: int, backoff: float, max_wait: float) -> T:
    """Retries after a retryable `RowError`, honouring its `retry_after`, and after an `OSError`."""
    for tries in range(retries):
        try:
            return await attempt()
        except RowError as error:
            if not error.retryable:
                raise
            asked = error.retry_after
        except OSError:
            asked = 0
        await asyncio.sleep(min(max(asked, backoff * 2 ** min(tries, 20) * random.uniform(1, 1.5)), max_wait))
    return await attempt()
