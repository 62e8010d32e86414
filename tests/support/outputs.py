"""Output folders for the commands that read them, written by the real writer with no executor."""

from pipeline.config.parts import make_job
from pipeline.config.stored import resolved
from pipeline.execution.commits import write_part
from pipeline.planning.work import read_records
from pipeline.store import schema
from pipeline.store.manifest import Manifest
from pipeline.store.output import Output
from stages.core.apply import apply
from stages.core.errors import RowError
from stages.core.meter import Meter
from stages.core.record import Reply
from stages.engines.checkpoint import Checkpoint
from tests.support.echo import EchoJob
from tests.support.harness import fetched, make_config
from tests.support.inputs import survey

RUN_ID = "20250101T000000-000000"


def write_output(path, folder, replies, job_type=EchoJob, **sections):
    """`replies` maps an id to its text, to a text and a finish reason, or to None for a failure."""
    config = make_config(path=path, output=folder, **sections)
    checkpoint = Checkpoint(config.model.name)
    job, meter, output = make_job(config, checkpoint, job_type), Meter(), Output(str(folder))
    found = survey(config)
    records = fetched([record for part in found.work for record in read_records(part, job.reading)], job.fetch(meter))
    stages = job.cpu_stages(meter)
    output.clear("data", schema.DATA)
    output.clear("errors", schema.ERRORS)
    for number, record in enumerate(reversed(records)):  # one part each, out of order
        apply(stages, record, meter)
        if (reply := replies.get(record.id, "a reply")) is None:
            record.fail("generate", RowError("planted", "the test says so"))
        else:
            record.reply = Reply(*((reply, "stop") if isinstance(reply, str) else reply), [1, 2, 3], [4, 5])
        write_part(output, config.output, f"part-{RUN_ID}-{number:05}", [record])
    manifest = Manifest.start(RUN_ID, resolved(config), checkpoint)
    manifest.status, manifest.counts = "finished", {"chats": found.chats}
    manifest.save(output)
    return output
