"""`--parts`: more drivers for one job, since one Ray Data scheduler has one core.

The run's own process is the first. Each of the others is an actor, with a graph, engines and writers of its own. They
share the plan, the lock, the output and the fetch and CPU actors. A piece of the input is the part's that asks first.
"""

import math
import queue
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from pipeline.errors import RunFailedError
from pipeline.execute.execution import Counted, Execution
from pipeline.execute.progress.counts import RowCounts
from pipeline.execute.ray import graph, internals
from pipeline.execute.ray.actors.starting import ActorConfig
from pipeline.execute.ray.drain import LAST_COMMIT_SECONDS, drain
from pipeline.execute.ray.later_work import GetWork, known_work
from pipeline.execute.ray.sink import Sink
from pipeline.execute.step import Pass
from pipeline.execute.writing import PartWriter, Written
from pipeline.plan.leftovers import leftovers
from pipeline.store.index import fence
from stages.core.meter import Metrics

_REPORT_SECONDS = 0.25
_FRUITLESS_DEATHS = 3
_LAST_WRITE_SECONDS = 2  # for a file that was being published just as its fence closed
Report = list[Counted | Written]


class _StoppedError(Exception):
    pass


class Part:
    writes_aside = False

    def __init__(self) -> None:
        self._news: queue.SimpleQueue[Counted | Written] = queue.SimpleQueue()
        self._block_rows, self._must_stop = 0, False
        self.count = self.note_written = self._news.put

    def run(self, steps: Pass, config: ActorConfig, work: list[GetWork], writer: PartWriter, name: str) -> None:
        def tick() -> None:
            sink.block_rows = self._block_rows or sink.block_rows
            if self._must_stop:
                raise _StoppedError

        names = (f"{name}-{number:05}" for number in count(1))
        with suppress(_StoppedError), closing(Sink(self, writer, names, steps)) as sink:
            drain(graph.build(steps, config, work, name), sink, tick)

    def report(self, block_rows: int, must_stop: bool) -> Report:
        self._block_rows, self._must_stop = block_rows, must_stop
        return _all_in(self._news)


class Parts:
    """A thread looks after each of the other parts, and `poll` takes in what they have done."""

    def __init__(self, execution: Execution, steps: Pass, config: ActorConfig, sink: Sink, work: list[GetWork]) -> None:
        self._execution, self._steps, self._config, self._sink = execution, steps, config, sink
        self._count = steps.resources.parts
        cuts = math.ceil(2 * self._count / len(work)) if self._count > 1 else 1
        self._pieces: list[GetWork] = [partial(_cut, one, cut, cuts) for one in work for cut in range(cuts)]
        self._news: queue.SimpleQueue[Counted | Written] = queue.SimpleQueue()
        self._threads, self._stopping = ThreadPoolExecutor(self._count, "part"), threading.Event()
        self._running: list[Any] | None = None
        for number in () if execution.writes_aside else range(1, self._count):  # so that each has some
            internals.kv_put(self._key(number), b"%d" % number)

    def first_graph(self) -> Any:
        work = self._pieces if self._count == 1 else self._to_claim(0, set())
        return graph.build(self._steps_of(0), self._config, work, "first")

    def poll(self) -> bool:
        """Returns whether any other part is at work. Under `--overwrite`, they start once the folder is this run's."""
        if self._running is None and not self._execution.writes_aside:
            self._running = [self._threads.submit(self._keep_running, number) for number in range(1, self._count)]
        ended = [one for one in self._running or () if one.done()]
        self._take_news()
        for one in ended:
            one.result()
        return len(ended) < len(self._running or ())

    def stop(self) -> None:
        """Has them commit their rows, and does not wait for that."""
        self._stopping.set()

    def close(self) -> None:
        self.stop()
        wait(self._running or (), LAST_COMMIT_SECONDS + 5)
        self._threads.shutdown(wait=False)
        self._take_news()

    def _take_news(self) -> None:
        for one in _all_in(self._news):
            self._execution.note_written(one) if isinstance(one, Written) else self._execution.count(one)

    def _keep_running(self, number: int) -> None:
        execution, counts, fruitless = self._execution, Counter[tuple[str, str]](), 0
        own, claimed = list[GetWork](), set[int]()
        free = (internals.kv_get(self._key(n)) in (None, b"%d" % number) for n in reversed(range(len(self._pieces))))
        has_work = any(free)
        while has_work and not self._stopping.is_set():
            before = counts.copy()
            to_read = own + self._to_claim(number, claimed)
            with fence(execution.run.output) as output:
                if not to_read or self._run(number, to_read, execution.writer._replace(output=output), counts):
                    return
            time.sleep(_LAST_WRITE_SECONDS)
            claimed = {n for n in range(len(self._pieces)) if internals.kv_get(self._key(n)) == b"%d" % number}
            work = list(filter(None, (self._pieces[n]() for n in sorted(claimed))))
            reads = {name: step.reading.mode.reads for name, step in self._steps.steps.items()}
            left, stored = leftovers(work, execution.run.output, reads)
            own, notice = [partial(known_work, one) for one in left], f"Part {number} died, and was started again."
            self._news.put((_corrections(counts, stored), Metrics(notices=[notice])))
            counts, fruitless = stored, (fruitless + 1) * (stored == before)
            if fruitless == _FRUITLESS_DEATHS:
                raise RunFailedError(f"part {number} died {fruitless} times, with no row committed in between")

    def _run(self, number: int, work: list[GetWork], writer: PartWriter, counts: Counter[tuple[str, str]]) -> bool:
        """Returns False if the part has died, or is frozen."""
        actor = ray.remote(num_cpus=0, max_concurrency=2, scheduling_strategy="SPREAD")(Part).remote()
        name = next(self._execution.run.part_names)
        try:
            running, has_ended = actor.run.remote(self._steps_of(number), self._config, work, writer, name), False
            while not has_ended:
                has_ended = bool(ray.wait([running], timeout=_REPORT_SECONDS)[0])
                report = actor.report.remote(self._sink.block_rows, self._stopping.is_set())
                for one in ray.get(report, timeout=60 * self._steps.hang_minutes or None):
                    self._news.put(one)
                    counts.update({} if isinstance(one, Written) else _by_status(one[0]))
            ray.get(running)
        except RayTaskError:
            raise
        except RayError:
            return False
        finally:
            ray.kill(actor)
        return True

    def _steps_of(self, number: int) -> Pass:
        return self._steps.placed(replace(self._steps.resources, part=number))

    def _to_claim(self, number: int, claimed: set[int]) -> list[GetWork]:
        order = sorted(set(range(len(self._pieces))) - claimed, key=lambda n: (n != number, n))
        return [partial(_claim, self._pieces[n], self._key(n), b"%d" % number) for n in order]

    def _key(self, piece: int) -> bytes:
        return self._config.key(f"piece/{piece}")


def _cut(whole: GetWork, cut: int, cuts: int) -> Any:
    return (work := whole()) and replace(work, cut=cut, cuts=cuts)


def _claim(piece: GetWork, key: bytes, part: bytes) -> Any:
    work = piece()  # first, so that the driver need not wait for the plan of one that is claimed
    return work if internals.kv_setdefault(key, part) == part else None


def _by_status(counts: dict[str, RowCounts]) -> dict[tuple[str, str], int]:
    return {
        (step, status): rows
        for step, own in counts.items()
        for status, rows in (("result", own.done), ("error", own.failed), ("skip", own.filtered))
    }


def _corrections(reported: Counter[tuple[str, str]], stored: Counter[tuple[str, str]]) -> dict[str, RowCounts]:
    """A dead part has reported rows that it did not commit, and may have committed some that it did not report."""
    more = stored.copy()
    more.subtract(reported)
    return {step: RowCounts(more[step, "result"], more[step, "error"], more[step, "skip"]) for step, _ in more}


def _all_in(news: queue.SimpleQueue[Counted | Written]) -> Report:
    return [news.get() for _ in range(news.qsize())]
