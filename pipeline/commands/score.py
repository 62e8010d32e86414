"""`panscan score`."""

import typer

from pipeline.commands.arguments import OutputPath, Settings
from pipeline.config.loading import load_evaluation
from pipeline.evaluation.score import print_scores
from pipeline.evaluation.score import score as score_output
from pipeline.evaluation.scores import last_settings
from pipeline.store.manifest import MANIFEST, Manifest
from pipeline.store.output import Output
from pipeline.store.several import open_outputs


def score(output: OutputPath, settings: Settings = None) -> None:
    """Score finished rows, with no model."""
    settings, paths = list(settings or []), [output]
    while settings and not settings[0].startswith("evaluation") and Output(settings[0]).exists(MANIFEST):
        paths.append(settings.pop(0))
    folder = open_outputs(*paths)
    stored = Manifest.require(folder).config
    options = load_evaluation(settings, stored | {"evaluation": last_settings(folder) or stored["evaluation"]})
    print_scores(scores := score_output(folder, options))
    raise typer.Exit(1 if scores.missed else 0)
