"""One run of a job: lock, plan, execute, audit, score."""

from contextlib import ExitStack
from dataclasses import replace

from pipeline.config.model import Config
from pipeline.config.recipe import passes_of, steps_of
from pipeline.evaluation.score import check_can_score, print_scores, score
from pipeline.execution.job import Job
from pipeline.execution.signals import Signals
from pipeline.passes import Passes, whole_recipe
from pipeline.result import RunResult
from pipeline.store.lock import locked
from pipeline.store.manifest import new_run_id
from pipeline.store.output import writable_output
from stages.chat.filters import expression
from stages.core.errors import UsageError


def run(config: Config, *, overwrite: bool = False, redo: str | None = None) -> RunResult:
    """Runs a job, or what is missing of it. Progress goes to standard error.

    `redo` is an expression over the output's columns: the rows for which it holds are done again.
    """
    return run_as(Job, config, overwrite, redo)


def run_as(job_type: type[Job], config: Config, overwrite: bool = False, redo: str | None = None) -> RunResult:
    """`job_type` builds the stages. Tests and benchmarks give their own."""
    _check_redo(redo, overwrite)
    run_id, steps = new_run_id(), steps_of(config)
    with Signals() as signals, ExitStack() as stack:
        output = stack.enter_context(locked(writable_output(config.output.path), run_id))
        check_can_score(output, config.evaluation, [step.name for step in config.steps])
        passes = Passes(job_type, steps, output, run_id, signals, stack, overwrite, redo)

        with whole_recipe(config, passes):
            for together in passes_of(steps):
                passes.run(together)
        result = passes.result

        if not config.evaluation.metrics or not passes.owns_folders or not result.rows:
            return result
        print_scores(scores := score(output, config.evaluation))
    values = {name: found.value for name, found in scores.metrics.items()}
    return replace(result, ok=result.ok and not scores.missed, scores=values)


def _check_redo(redo: str | None, overwrite: bool) -> None:
    if redo is None:
        return
    if overwrite:
        raise UsageError("--redo keeps the other results, and --overwrite discards them: pass only one")
    try:
        expression(redo)
    except ValueError as error:
        raise UsageError(f"--redo {error}") from None
