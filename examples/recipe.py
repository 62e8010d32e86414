"""Code for a step of configs/rewrite.yaml."""

from typing import Any


def count_words(row: dict[str, Any]) -> int:
    return len((row["rewrite"] or row["caption"]).split())
