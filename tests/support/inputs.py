"""An input's rows, as the read stage gives them."""

from pipeline.cli.check.sample import sample_of_input
from pipeline.config.recipe import steps_of
from pipeline.store.files import Output
from tests.support.models.harness import make_config


def records_and_notices(config):
    steps = steps_of(config)
    with sample_of_input(steps, Output(config.output.path)) as sample:
        return sample.records(steps[0], sample.rows)


def records_of(config):
    return records_and_notices(config)[0]


def read(path, **sections):
    """The records, by id."""
    return {record.id: record for record in records_of(make_config(path=path, **sections))}


def notices(path, **sections):
    return " ".join(records_and_notices(make_config(path=path, **sections))[1])


def gist(records):
    """Each row's texts and images, or the kind of its failure."""
    return {
        key: r.failure.kind if r.failure else [*(m.text for m in r.messages), *(p.address or p.data for p in r.images)]
        for key, r in records.items()
    }
