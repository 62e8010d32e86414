"""panscan from Python: `apply`, `Session` and `load`."""

import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, Self, TypeVar

import pyarrow as pa
from PIL import Image

from pipeline.config.loading import validated
from pipeline.config.model import Config
from pipeline.config.parts import make_job
from pipeline.config.recipe import Step, lead_of, steps_of
from pipeline.execution.chain import Chain, Loaded, StepJob
from pipeline.execution.in_memory import CUT, Chains
from pipeline.execution.local import plan_here
from pipeline.export.table import Table, fitted
from pipeline.sources.in_memory import columns_of, is_instance, rows_of, with_columns
from pipeline.store.manifest import Manifest
from pipeline.store.output import Output
from pipeline.store.reading import consistently
from pipeline.store.row_groups import tables_of
from pipeline.store.several import open_outputs
from pipeline.terminal import say
from stages.core.errors import UsageError
from stages.core.meter import Meter
from stages.engines.checkpoint import Checkpoint, find_checkpoint
from stages.io.event_loop import BackgroundLoop

Data = TypeVar("Data")
Section = str | Mapping[str, Any]
_OF_A_RUN = ("output", "evaluation", "retry", "max_failed_fraction", "stop_after_failures")
_OF_FILES = ("path", "format", "limit", "shard", "split", "config", "sheet")


def apply(data: Data, *, model: Section, prompt: Section | None = None, **sections: Any) -> Data:
    """The same kind of table in the same order, with `response` and `error`, one of which is null.

    `data` is a list of dicts, a pandas or Arrow table, a `datasets.Dataset`, or a `ray.data.Dataset`, which stays lazy.
    `model` is a name and `prompt` the user's turn, or either is its section of the config, as the other arguments are.
    """
    session = Session(model, **sections)
    try:
        return session.apply(data, prompt=prompt)
    finally:
        session.close()


def load(output: str | os.PathLike[str]) -> pa.Table:
    """A finished run, as `panscan export` writes it to parquet: a row for each id, in the input's order."""

    def read(rows: Output) -> pa.Table:
        if (status := Manifest.require(rows).status) != "finished":
            raise UsageError(f"the last run in {rows} is {status}, so rows may be missing; run the job to its end")
        schema = (table := Table(rows, typed=True)).schema()
        for note in table.notes:
            say(f"Note: {note}")
        return pa.concat_tables([schema.empty_table(), *tables_of(fitted(table, schema), schema)])

    return consistently([open_outputs(os.fspath(output))], read)


class Session:
    """A model that stays loaded: from the start of a `with` block, or else from the first call, until `close`."""

    def __init__(self, model: Section, **sections: Any) -> None:
        self._sections = _as_sections(sections | {"model": model})
        self._config({})
        self._checkpoints: dict[str, Checkpoint] = {}
        self._said: set[str] = set()
        self._stack = ExitStack()
        self._running: tuple[BackgroundLoop, Loaded] | None = None

    def __enter__(self) -> Self:
        steps = steps_of(self._config({}))
        with ExitStack() as on_failure, _callers_settings_kept():
            on_failure.callback(self.close)
            self._load(steps, self._jobs(steps))
            on_failure.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._running = None
        self._stack.close()

    def apply(self, data: Data, *, prompt: Section | None = None, **sections: Any) -> Data:
        """As `panscan.apply`. These sections are laid over the session's, key by key."""
        steps = steps_of(self._config(_as_sections(sections | {"prompt": prompt})))
        jobs = self._jobs(steps)
        if is_instance(data, "ray.data", "Dataset"):
            from pipeline.execution.ray.lazy import apply_lazily

            return apply_lazily(data, jobs, jobs[steps.index(lead := lead_of(steps))].job, lead.config.pools)
        maker, rows = Chains(jobs), rows_of(data)
        chains, notices = maker.checked(rows, columns_of(data))
        self._say(notices)
        with _callers_settings_kept():
            count = len(data)  # type: ignore[arg-type]
            answers = self._answers(maker, chains, count, self._load(steps, jobs)) if count else []
        return with_columns(data, maker.table(answers, any(answer.get("reasoning") for answer in answers)))

    def _config(self, own: dict[str, Any]) -> Config:
        replaced = ("prompt", "steps") if "steps" in own else ("steps",) if "prompt" in own else ()
        settings = {name: section for name, section in self._sections.items() if name not in replaced} | own
        for name, section in own.items():
            if isinstance(section, Mapping) and isinstance(self._sections.get(name), Mapping):
                settings[name] = {**self._sections[name], **section}
        given = settings.get("input") or {}
        if refused := [
            *(name for name in _OF_A_RUN if name in settings),
            *(f"input.{k}" for k in _OF_FILES if k in given),
        ]:
            raise UsageError(f"{refused[0]} is for a job on files: use panscan.run")
        return validated(settings | {"input": {**given, "path": os.devnull}, "output": {"path": os.devnull}})

    def _jobs(self, steps: list[Step]) -> list[StepJob]:
        jobs = []
        for step in steps:
            if (key := repr(step.config.model)) not in self._checkpoints or step.is_function:
                self._checkpoints[key] = find_checkpoint(step.config.model)
            reading = replace(
                step.reading, step_generation=step.config.generation
            )  # the stages may be an earlier call's
            jobs.append(StepJob(step.name, make_job(step.config, self._checkpoints[key], reading=reading)))
        return jobs

    def _load(self, steps: list[Step], jobs: list[StepJob]) -> int:
        """Returns how many rows keep the engines full."""
        if not self._running:
            loop, loaded = self._running = self._stack.enter_context(BackgroundLoop()), Loaded(Meter())
            self._stack.callback(lambda: loop.run(loaded.close()))
        loaded, most = self._running[1], 0
        for step, job in zip(steps, jobs, strict=True):
            plan = plan_here(job.job, step.config.pools, loaded.meter)
            loaded.stages(job)
            loaded.load_engine(job, plan)
            most = max(most, plan.engine.calls)
        return most

    def _answers(self, maker: Chains, chains: Iterable[Chain], count: int, most: int) -> list[dict[str, Any]]:
        assert self._running
        loop, loaded = self._running
        loop.run(loaded.forget_files())
        answers: list[dict[str, Any]] = [{}] * count
        running: dict[Future[None], tuple[int, Chain]] = {}

        def collect() -> None:
            for done in wait(running, return_when=FIRST_COMPLETED).done:
                done.result()
                number, chain = running.pop(done)
                answers[number] = maker.answer(chain)
                bar.update()

        with _progress_bar(count) as bar:
            try:
                for number, chain in enumerate(chains):
                    running[loop.submit(loaded.finish(chain, maker.steps))] = number, chain
                    while len(running) >= most:
                        collect()
                while running:
                    collect()
            finally:
                for future in running:
                    future.cancel()
        self._say(loaded.meter.take().notices)
        if cut := sum(bool(answer.get(CUT)) for answer in answers):
            say(f"Note: {cut:,} reply(ies) were cut off, at generation.max_new_tokens or in a loop.")
        return answers

    def _say(self, notices: list[str]) -> None:
        for notice in (notice for notice in notices if notice not in self._said):
            self._said.add(notice)
            say(f"Note: {notice}")


def _as_sections(given: dict[str, Any]) -> dict[str, Any]:
    sections = {name: section for name, section in given.items() if section is not None}
    for name, key in (("model", "name"), ("prompt", "user")):
        if isinstance(text := sections.get(name), str | os.PathLike):
            sections[name] = {key: os.fspath(text)}
    return sections


def _progress_bar(count: int) -> Any:
    """In a notebook and on a terminal, and not in a log."""
    with warnings.catch_warnings(action="ignore"):  # that a notebook has no widgets
        from tqdm.auto import tqdm
    return tqdm(total=count, unit="row", disable=False if "ipykernel" in sys.modules else None)


@contextmanager
def _callers_settings_kept() -> Iterator[None]:
    """Decoding lifts Pillow's limit on pixels, and silences its warnings."""
    limit = Image.MAX_IMAGE_PIXELS
    try:
        with warnings.catch_warnings():
            yield
    finally:
        Image.MAX_IMAGE_PIXELS = limit
