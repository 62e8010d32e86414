import asyncio

from stages.core.errors import RowError
from stages.core.generation import GenerationOptions
from stages.core.meter import Meter
from stages.core.record import Record, Reply
from stages.core.request import Request
from stages.engines.base import BaseEngine


class FailsWhenSampling(BaseEngine):
    async def generate(self, request):
        if request.options.temperature:
            raise RowError("out_of_memory", "no room")
        return Reply("cut", "length", [1], [2])


def test_a_second_try_that_fails_keeps_each_first_sample_and_says_so():
    engine, record = FailsWhenSampling(), Record("row")
    engine._meter, record.request = Meter(), Request("row", [1], GenerationOptions(n=2, second_try={}))
    asyncio.run(engine(record))
    assert (record.reply.samples, record.reply.finish_reason, record.reply.tries) == (["cut", "cut"], "length", 2)
    assert engine._meter.take().notices == ["A second try failed, so its row keeps the first reply: out_of_memory"]
