"""What a person reads at the end of a run."""

from pipeline.config import Config
from pipeline.result import RunResult
from pipeline.sink import Tally
from pipeline.terminal import say


def summary(result: RunResult, tally: Tally, config: Config) -> None:
    tried = tally.done + tally.failed
    if not tried:
        say(f"Nothing to do: all {result.rows:,} row(s) are done.")
    else:
        earlier = f" ({result.skipped:,} of them before)" if result.skipped else ""
        say(f"{result.done:,} of {result.rows:,} row(s) done{earlier}, {result.failed:,} failed.")
    for cause, count in tally.causes.most_common():
        say(f"  {count:,} {cause}, such as {tally.examples[cause][:300]}")
    counts = tally.readings.counts
    if cut := counts.get("ended_by_length"):
        say(f"{cut:,} of the replies were cut at generation.max_new_tokens, or at the end of the model's context.")
    if loops := counts.get("ended_by_repetition"):
        say(f"{loops:,} of the replies fell into a loop, and were ended early.")
    if tried:
        tokens = counts.get("completion_tokens", 0)
        speed = f"{tried / result.seconds:,.2f} rows/s, {tokens / result.seconds:,.1f} new tokens/s"
        say(f"{result.seconds:,.1f} s with start-up: {speed}.")
    if not result.ok:
        say(f"More than max_failed_fraction ({config.max_failed_fraction:g}) of the rows failed.")
    say(f"Output: {result.output}")
