"""The real job, held at each step of its start until a test has seen it. `python -m tests.support.jobs.paced` runs it.

A file in the folder that the environment gives as `FOLDER`, named for a step, lets that step go on.
"""

import asyncio
import os
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from pipeline.cli import app
from pipeline.cli import run as run_command
from pipeline.execute.progress import progress
from pipeline.execute.worker import Worker
from pipeline.run import run_as
from stages.core.meter import Meter
from tests.support.clusters import wait_for

FOLDER, REPLIES = "PACED_FOLDER", "replies"


class PacedWorker(Worker):
    def cpu_stages(self, meter):
        return super().cpu_stages(self._paced(meter))

    def count_gpus(self, meter):
        return super().count_gpus(self._paced(meter))

    def engine(self, plan, meter):
        engine = super().engine(plan, self._paced(meter))
        generate = engine.generate

        async def held(request):
            reply = await generate(request)
            await asyncio.to_thread(self._wait_for, REPLIES)
            return reply

        engine.generate = held
        return engine

    def _paced(self, meter):
        @contextmanager
        def held(text):
            with Meter.phase(meter, text):
                self._wait_for(text)
                yield

        meter.phase = held
        return meter

    def _wait_for(self, step):
        wait_for(Path(os.environ[FOLDER], step).exists, seconds=300)


if __name__ == "__main__":
    from tests.support.jobs.paced import PacedWorker as ImportableWorker

    progress._LINE_SECONDS = 0.2
    run_command.run_job = partial(run_as, ImportableWorker)
    app.main()
