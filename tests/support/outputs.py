"""Output folders for the commands that read them, written by the real sink with no Ray."""

from pipeline.execution.block import Block
from pipeline.execution.ray import sink
from stages.core.apply import apply
from pipeline.planning.survey import survey_input
from pipeline.planning.work import read_records
from pipeline.store import schema
from pipeline.store.manifest import Manifest
from pipeline.store.output import Output
from stages.core.errors import RowError
from stages.core.meter import Meter
from stages.core.record import Reply
from stages.engines.checkpoint import Checkpoint
from tests.support.echo import EchoJob
from tests.support.harness import fetched, make_config

RUN_ID = "20250101T000000-000000"


def write_output(path, folder, replies, job_type=EchoJob, **sections):
    """`replies` maps an id to its text, to a text and a finish reason, or to None for a failure."""
    config = make_config(path=path, output=folder, **sections)
    job, meter, output = job_type(config, Checkpoint(config.model.name)), Meter(), Output(str(folder))
    work = (survey := survey_input(config)).work
    records = fetched([record for part in work for record in read_records(part, config)], job.fetch(meter))
    stages = job.cpu_stages(meter)
    output.clear("data", schema.DATA)
    output.clear("errors", schema.ERRORS)
    for number, record in enumerate(reversed(records)):  # one part each, out of order
        apply(stages, record, meter)
        if (reply := replies.get(record.id, "a reply")) is None:
            record.fail("generate", RowError("planted", "the test says so"))
        else:
            record.reply = Reply(*((reply, "stop") if isinstance(reply, str) else reply), [1, 2, 3], [4, 5])
        sink.write_part(output, config.output, f"part-{RUN_ID}-{number:05}", Block([record]).to_arrow())
    manifest = Manifest.start(RUN_ID, config, job.checkpoint)
    manifest.status, manifest.counts = "finished", {"chats": survey.chats}
    manifest.save(output)
    return output
