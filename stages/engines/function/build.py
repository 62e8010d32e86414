"""Builds the engine's two halves."""

import asyncio
import inspect
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from stages.chat.cells import UserRow
from stages.core.generation import GenerationOptions
from stages.core.meter import Meter
from stages.core.record import Record, Reply
from stages.core.request import Request
from stages.core.user_code import UserCode
from stages.engines.base import Activity, BaseEngine
from stages.engines.build import CpuHalf, EngineSettings, Placement


class WholeRow:
    name = "preprocess"

    def __call__(self, record: Record) -> None:
        row = UserRow({"id": record.id} | (record.columns or {}))
        # Copies, since the decoder's cache keeps its own.
        row["images"] = [picture.pixels.copy() for picture in record.images if picture.pixels]
        record.request, record.columns = Request(record.id, [], GenerationOptions(), payload=row), None


class FunctionEngine(BaseEngine):
    """Calls it on one thread, a row at a time. An `async` function gets many rows at once."""

    def __init__(self, code: UserCode, meter: Meter) -> None:
        self._code = code
        self._thread = ThreadPoolExecutor(1, "function")
        self._function = self._thread.submit(code.build).result()
        self._activity = Activity(meter)

    async def generate(self, request: Request) -> Reply:
        with self._activity.request():
            value = await asyncio.wrap_future(self._thread.submit(self._call, request.payload))
            with self._code.failing_the_row():
                value = await value if inspect.isawaitable(value) else value
                text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=_listed)
        return Reply(text, "stop", [], [], type="text" if isinstance(value, str) else "json")

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _call(self, row: dict[str, Any]) -> Any:
        with self._code.failing_the_row():
            return self._function(row)


def _listed(value: Any) -> Any:
    """NumPy's and torch's numbers and arrays."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"its result holds a {type(value).__name__}, which JSON has no form for")
    return value.tolist()


def cpu_half(settings: EngineSettings, meter: Meter) -> CpuHalf:
    return CpuHalf([], [WholeRow()])


def engine(settings: EngineSettings, placement: Placement, meter: Meter) -> FunctionEngine:
    assert settings.checkpoint.code
    with meter.phase("loading your code"):
        return FunctionEngine(settings.checkpoint.code, meter)


def count_gpus() -> int:
    return 0
