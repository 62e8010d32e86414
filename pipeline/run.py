"""One run of a job: lock, plan, execute, audit, score."""

from dataclasses import replace

from pipeline.config import parts
from pipeline.config.model import Config
from pipeline.config.stored import resolved
from pipeline.evaluation.score import check_can_score, print_scores, score
from pipeline.execution.execute import execute
from pipeline.execution.job import Job
from pipeline.execution.run_state import RunState
from pipeline.execution.signals import Signals
from pipeline.planning.plan import plan_run
from pipeline.result import RunResult
from pipeline.store.lock import locked
from pipeline.store.manifest import new_run_id
from pipeline.store.output import writable_output


def run(config: Config, *, overwrite: bool = False) -> RunResult:
    """Runs a job, or what is missing of it. Progress goes to standard error."""
    return run_as(Job, config, overwrite)


def run_as(job_type: type[Job], config: Config, overwrite: bool = False) -> RunResult:
    """`job_type` builds the stages. Tests and benchmarks give their own."""
    run_id = new_run_id()
    with Signals() as signals, locked(writable_output(config.output.path), run_id) as output:
        check_can_score(output, config.evaluation)
        plan = plan_run(output, parts.plan_options(config), overwrite)

        with RunState(output, run_id, resolved(config), plan, signals) as state:
            state.transaction.refresh()
            if plan.survey.work:
                execute(parts.make_job(config, plan.checkpoint, job_type), state, parts.execution_options(config))
            state.transaction.finish(config.output.compact)
            result = state.audit(config.max_failed_fraction)

        if not config.evaluation.metrics or not state.transaction.owns_folder:
            return result
        print_scores(scores := score(output, config.evaluation))
    values = {name: found.value for name, found in scores.metrics.items()}
    return replace(result, ok=result.ok and not scores.missed, scores=values)
