"""panscan: exact, resumable batch inference for vision-language models."""

from pipeline import Config, RunResult, run
from pipeline.api import Session, apply, load

__all__ = ["Config", "RunResult", "Session", "apply", "load", "run"]
