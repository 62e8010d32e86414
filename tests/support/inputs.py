"""An input's rows, as the read stage gives them."""

from pipeline.config.recipe import read_options
from pipeline.planning.plan import survey_input
from pipeline.planning.work import read_records
from pipeline.store.output import Output
from tests.support.harness import make_config


def survey(config):
    return survey_input(read_options(config), config.fetch, Output(config.output.path))


def records_of(config):
    return [record for work in survey(config).work for record in read_records(work, read_options(config))]


def read(path, **sections):
    """The records, by id."""
    return {record.id: record for record in records_of(make_config(path=path, **sections))}


def notices(path, **sections):
    return " ".join(survey(make_config(path=path, **sections)).notices)


def gist(records):
    """Each row's texts and images, or the kind of its failure."""
    return {
        key: r.failure.kind if r.failure else [*(m.text for m in r.messages), *(p.address or p.data for p in r.images)]
        for key, r in records.items()
    }
