"""A job whose replies a test can tell in advance, and that notes each one that it makes."""

import json
from dataclasses import replace
from pathlib import Path

from stages.core.errors import RowError
from stages.core.record import Reply
from tests.support.jobs.echo import EchoWorker, run_echo, stored


class ScriptedWorker(EchoWorker):
    """It replies with the prompt's text, a word for each token. A prompt that starts with `fail` fails."""

    def engine(self, plan, meter):
        meter.count("engines_loaded")
        log = Path(self.engine_settings.checkpoint.name).with_name("asked.jsonl")

        async def answer(record):
            words, options = record.messages[-1].text.split(), record.generation or self.engine_settings.generation
            with log.open("a") as file:
                print(json.dumps(record.messages[-1].text), file=file)
            if words[:1] == ["fail"]:
                raise RowError("planted", "the test says so")
            is_cut = len(words) > options.max_new_tokens
            record.reply = Reply(" ".join(words[: options.max_new_tokens]), "length" if is_cut else "stop", [1], [2])
            if options.n > 1:
                record.reply = replace(record.reply, text=words[0], samples=words)

        answer.name = "generate"
        return answer


def run_scripted(folder, path, **sections):
    """The result, and the prompts that the engine was asked."""
    (log := Path(folder, "asked.jsonl")).write_text("")
    result = run_echo(folder, path, worker_type=ScriptedWorker, **sections)
    return result, sorted(map(json.loads, log.read_text().splitlines()))


def replies(folder):
    return {key: row["response"] for key, row in stored(folder).items()}


def step(name, user, **keys):
    return {"name": name, "prompt": {"user": user}, **keys}
