"""`panscan score`."""

import typer

from pipeline.cli.arguments import OutputPath, Settings
from pipeline.config.loading import load_evaluation
from pipeline.results.evaluation.score import print_scores
from pipeline.results.evaluation.score import score as score_output
from pipeline.results.evaluation.scores import last_settings
from pipeline.results.reading import consistently, open_outputs
from pipeline.store.files import MANIFEST, Output


def score(output: OutputPath, settings: Settings = None) -> None:
    """Score finished rows, with no model."""
    settings, paths = list(settings or []), [output]
    while settings and not settings[0].startswith("evaluation") and Output(settings[0]).exists(MANIFEST):
        paths.append(settings.pop(0))
    outputs = open_outputs(*paths)
    stored, last = consistently([outputs], lambda results: (results.manifest.config, last_settings(results)))
    options = load_evaluation(settings, stored | {"evaluation": last or stored["evaluation"]})
    print_scores(scores := score_output(outputs, options))
    raise typer.Exit(1 if scores.missed else 0)
