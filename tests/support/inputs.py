"""An input's rows, as the read stage gives them."""

from pipeline.planning.survey import survey_input
from pipeline.planning.work import read_records
from tests.support.harness import make_config


def read(path, **sections):
    """The records, by id."""
    config = make_config(path=path, **sections)
    work = survey_input(config).work
    return {record.id: record for part in work for record in read_records(part, config)}


def notices(path, **sections):
    return " ".join(survey_input(make_config(path=path, **sections)).notices)


def gist(records):
    """Each row's texts and images, or the kind of its failure."""
    return {
        key: r.failure.kind if r.failure else [*(m.text for m in r.messages), *(p.address or p.data for p in r.images)]
        for key, r in records.items()
    }
