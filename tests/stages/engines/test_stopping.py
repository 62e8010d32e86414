"""When a reply ends, and what is kept of it."""

import json
import shutil

import pytest

from stages.core.generation import GenerationOptions
from stages.core.request import Request
from stages.engines.stopping import Stopping
from stages.engines.transformers import fallback
from tests.support.models import oracle
from tests.support.models.chats import as_row, generated_chats, turn
from tests.support.models.families import GRANITE
from tests.support.models.harness import Harness


def feed(text, **options):
    """Feeds the text's tokens one by one, as if Granite Docling wrote them. Returns the reply and how many it had."""
    tokenizer = oracle.processor(GRANITE).tokenizer
    stopping = Stopping({tokenizer.eos_token_id}, tokenizer.decode)
    request = Request("row", tokenizer.encode("Say:"), GenerationOptions(max_new_tokens=10_000, **options))
    tokens = []
    for token in [*tokenizer.encode(text), tokenizer.eos_token_id]:
        tokens.append(token)
        if reason := stopping.reason(request, tokens):
            return stopping.reply(request, tokens, reason)
    raise AssertionError("the stop token did not stop it")


@pytest.mark.hub
def test_stop_tokens_and_outer_white_space_go_and_other_special_tokens_stay():
    assert feed("\n <doctag><text>Hi , you</text></doctag> ").text == "<doctag><text>Hi , you</text></doctag>"


@pytest.mark.parametrize(
    ("text", "stop", "kept"),
    [
        ("one two three four", ["wo th"], "one t"),
        ("a\n\nb and more", ["zzz", "\n\n"], "a"),
        ("price 🧾🧾 total and more", ["🧾 t"], "price 🧾"),
        ("<text>a</text><text>b</text>", ["</text>"], "<text>a"),
        ("word and other things, then the END of it all", ["END"], "word and other things, then the"),
    ],
)
@pytest.mark.hub
def test_a_stop_string_ends_the_reply_at_once_wherever_tokens_split_it(text, stop, kept):
    reply = feed(text, stop=stop)
    tokenizer = oracle.processor(GRANITE).tokenizer
    assert (reply.text, reply.finish_reason) == (kept, "stop")
    assert not any(string in tokenizer.decode(reply.completion_token_ids[:-1]) for string in stop)


@pytest.mark.hub
def test_a_stop_string_in_the_prompt_does_not_count():
    assert feed(" yes", stop=["Say:", ": y"]).text == "yes"


@pytest.mark.parametrize(
    ("loop", "within"),
    [
        ("The cat sits on the mat. ", 160),
        (" the", 160),
        ("<text><loc_10><loc_20><loc_30><loc_40>Terms and conditions apply to each of the items above.</text>\n", 200),
        ("<ecel>", 550),
        ("<ecel><ecel><nl>", 2100),
    ],
)
@pytest.mark.hub
def test_a_loop_ends_early_unless_the_key_is_off(loop, within):
    text = "A fair start. " + loop * (800 if len(loop) < 30 else 40)
    reply = feed(text)
    assert reply.finish_reason == "repetition"
    assert len(reply.completion_token_ids) <= within
    assert feed(text, stop_on_repetition=False).finish_reason == "stop"


@pytest.mark.parametrize(
    "table",
    [
        "<otsl>" + "<ched>Day" * 31 + "<nl>" + ("<ecel>" * 31 + "<nl>") * 45 + "</otsl>",
        "<otsl>" + "".join(f"<fcel>{n}" + "<ecel>" * 200 + "<nl>" for n in range(20)) + "</otsl>",
        "<otsl>" + ("<fcel>n/a" * 8 + "<nl>") * 30 + "</otsl>",
        "| a | b |\n" + ("|   " * 12 + "|\n") * 40,
        "<table>" + ("<tr>" + "<td></td>" * 10 + "</tr>") * 30 + "</table>",
        "Contents " + ". " * 200 + "7",
    ],
    ids=["blank form", "wide", "same value", "markdown", "html", "leader"],
)
@pytest.mark.hub
def test_a_real_table_with_many_empty_cells_is_no_loop(table):
    assert feed(table).finish_reason == "stop"


@pytest.mark.parametrize("family", ["gemma3", "fallback"])
@pytest.mark.parametrize("listed_by", ["tokenizer", "generation config"])
def test_the_engine_stops_on_the_stop_tokens_of_both_lists(checkpoint, tmp_path, family, listed_by):
    name, chat = checkpoint(family), [turn("user", "what")]
    tokens = oracle.completion(name, oracle.inputs(name, chat), 12)
    tokenizer = oracle.processor(name).tokenizer
    stop = next(t for t in tokens[3:] if t not in oracle.prompt_ids(name, chat))
    harness = Harness(shutil.copytree(name, tmp_path / "model").as_posix(), generation={"max_new_tokens": 12})
    record = harness.record(as_row(chat))
    file, key, value = {
        "tokenizer": ("tokenizer_config.json", "eos_token", tokenizer.convert_ids_to_tokens(stop)),
        "generation config": ("generation_config.json", "eos_token_id", [1, stop]),
    }[listed_by]
    path = tmp_path / "model" / file
    path.write_text(json.dumps(json.loads(path.read_text()) | {key: value}))
    reply = harness.answer([record])[0].reply
    assert (reply.completion_token_ids, reply.finish_reason) == (tokens[: tokens.index(stop) + 1], "stop")


def test_the_fallback_caches_whatever_the_checkpoint_says(checkpoint, monkeypatch):
    lengths, generate = [], fallback.PaddedBatches._generate

    def watched(self, batch):
        self._model.generation_config.use_cache = self._model.config.text_config.use_cache = False
        embeddings = self._model.get_input_embeddings()
        embeddings.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[-1]))
        generate(self, batch)

    monkeypatch.setattr(fallback.PaddedBatches, "_generate", watched)
    harness = Harness(checkpoint("fallback"), generation={"max_new_tokens": 4})
    harness.answer([harness.record(as_row(generated_chats(1)[0]))])
    assert lengths[1:] == [1, 1, 1]
