"""`panscan score`."""

import typer

from pipeline.commands.arguments import OutputPath, Settings
from pipeline.config.loading import load_evaluation
from pipeline.evaluation.score import print_scores
from pipeline.evaluation.score import score as score_output
from pipeline.evaluation.scores import last_settings
from pipeline.store.manifest import Manifest
from pipeline.store.output import Output


def score(output: OutputPath, settings: Settings = None) -> None:
    """Score finished rows, with no model."""
    folder = Output(output)
    stored = Manifest.require(folder).config
    options = load_evaluation(settings or [], stored | {"evaluation": last_settings(folder) or stored["evaluation"]})
    print_scores(scores := score_output(folder, options))
    raise typer.Exit(1 if scores.missed else 0)
