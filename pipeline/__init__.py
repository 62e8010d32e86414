"""panscan: exact, resumable batch inference for vision-language models."""

from pipeline.config.model import Config
from pipeline.result import RunResult
from pipeline.run import run

__all__ = ["Config", "RunResult", "run"]
