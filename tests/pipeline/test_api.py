"""`import panscan`."""

import asyncio
import io
import logging
import os
import signal
import warnings
from collections import Counter

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import transformers
from PIL import Image

import panscan
import pipeline
from stages.core.errors import UsageError
from stages.core.meter import Meter
from stages.engines.transformers import start
from tests.support.chat_server import PATH, says
from tests.support.clips import write_clip
from tests.support.jobs.scripted import step
from tests.support.models import oracle
from tests.support.models.chats import encoded, image, picture, turn

QUESTIONS = ["what is this", "count", "describe the first page"]
SHORT = {"generation": {"max_new_tokens": 4}}


@pytest.fixture(scope="module")
def session(checkpoint):
    with panscan.Session(model=checkpoint("gemma3"), **SHORT) as loaded:
        yield loaded


@pytest.fixture
def prefilled(monkeypatch):
    """Gives the prompt tokens that a session has computed."""
    counts = Counter()
    monkeypatch.setattr(Meter, "count", lambda _, name, amount=1: counts.update({name: amount}))
    return lambda model: model._loop.runner.meter.status.prompt_tokens - counts["prompt_tokens_reused"]


def expected(name, n, text, tokens=4):
    ids = oracle.completion(name, oracle.inputs(name, [turn("user", image(picture(n)), text)]), tokens)
    return oracle.processor(name).decode(ids).strip()


def rows(cell=lambda n: picture(n)):
    return [{"question": text, "image": cell(n)} for n, text in enumerate(QUESTIONS)] + [
        {"question": None, "image": None}
    ]


TABLES = {
    "list": rows,
    "pandas": lambda: pd.DataFrame(rows(), index=[7, 7, 2, 0]),
    "arrow": lambda: pa.Table.from_pylist(rows(lambda n: encoded(picture(n)))),
    "datasets": lambda: (
        datasets.Dataset.from_list(rows()[::-1]).cast_column("image", datasets.Image()).select([3, 2, 1, 0])
    ),
}


@pytest.mark.parametrize("kind", TABLES)
def test_each_kind_of_table_comes_back_in_its_order_with_the_oracles_replies(session, checkpoint, kind):
    answers = session.apply(data := TABLES[kind](), prompt="{{ question }}")
    assert type(answers) is type(data)
    found = (
        answers.astype(object).where(answers.notna(), None).to_dict("records")
        if kind == "pandas"
        else answers.to_pylist()
        if kind == "arrow"
        else list(answers)
    )
    assert [list(row) for row in found] == [["question", "image", "response", "error"]] * 4
    replies = [expected(checkpoint("gemma3"), n, text) for n, text in enumerate(QUESTIONS)]
    assert [(row["response"], row["error"] and row["error"][:14]) for row in found] == [
        *((reply, None) for reply in replies),
        (None, "missing_column"),
    ]


def test_a_session_loads_once_and_each_call_has_its_own_settings(session, checkpoint, monkeypatch):
    monkeypatch.setattr(start, "load_model", None)
    name, data = checkpoint("gemma3"), [{"image": picture(1), "response": "mine"}]
    (row,) = session.apply(data, prompt="count", generation={"max_new_tokens": 2})
    assert (row["response"], row["input_response"], data[0]["response"]) == (
        expected(name, 1, "count", 2),
        "mine",
        "mine",
    )
    (row,) = session.apply(data, steps=[step("one", "count"), step("two", "and {{ one }}")])
    assert row["two"] == row["response"] == expected(name, 1, f"and {expected(name, 1, 'count')}")
    assert session.apply(data, prompt="count", filter="image_info[0].width > 99")[0]["error"].startswith("skipped")
    assert session.apply([], prompt="count") == []
    with pytest.raises(UsageError, match="names the column text"):
        session.apply(data, prompt="{{ text }}")


def test_samples_share_a_prefill_and_the_first_is_the_reply_of_one_alone(checkpoint, prefilled):
    data, sampled = [{"image": picture(5), "question": "the red cat " * 40}], {"temperature": 1.5, "max_new_tokens": 5}
    with panscan.Session(checkpoint("llava"), generation=sampled) as model:
        (row,), computed = model.apply(data, generation={"n": 4}), prefilled(model)
        assert (len(set(row["responses"])), row["responses"][0]) == (4, model.apply(data)[0]["response"])
    assert computed < 1.5 * len(
        oracle.prompt_ids(checkpoint("llava"), [turn("user", image(picture(5)), data[0]["question"])])
    )


def test_shared_examples_are_computed_once_and_give_the_oracles_reply(checkpoint, tmp_path, prefilled):
    name, long = checkpoint("gemma3"), "the red cat " * 40
    picture(9).save(tmp_path / "example.png")
    examples = [turn("user", image(str(tmp_path / "example.png")), long), turn("assistant", "a dog")]
    with panscan.Session(name, **SHORT) as model:
        answers = model.apply([{"image": picture(n)} for n in range(6)], prompt={"user": "what", "examples": examples})
        computed = prefilled(model)
    inputs = oracle.inputs(
        name, [turn("user", image(picture(9)), long), examples[1], turn("user", image(picture(5)), "what")]
    )
    assert answers[5]["response"] == oracle.processor(name).decode(oracle.completion(name, inputs, 4)).strip()
    assert computed < 2.5 * inputs["input_ids"].shape[1]


@pytest.mark.parametrize("honours", [True, False])
def test_a_server_is_asked_for_all_samples_at_once_or_else_one_by_one(server, honours, capsys):
    def route(handler):
        count = handler.body.get("n", 1) if honours else 1
        choices = [{"message": {"content": f"{n} {handler.body['seed']}"}} for n in range(count)]
        handler.reply(200, pd.Series({"choices": choices}).to_json().encode())

    server.routes[PATH], model = route, {"name": "m", "engine": "openai", "base_url": f"{server.url}/v1"}
    (row,) = panscan.apply([{"question": "q"}], model=model, generation={"n": 3, "temperature": 1})
    assert (len(set(row["responses"])), len(server.requests[PATH])) == (3, 2 if honours else 4)
    assert ("does not honour generation.n" in capsys.readouterr().err) != honours


def test_a_reply_that_fails_its_schema_keeps_its_text(server):
    server.routes[PATH] = lambda handler: says("{}" if "hello" in str(handler.body) else "No JSON,\nsorry")(handler)
    model = {"name": "m", "engine": "openai", "base_url": f"{server.url}/v1"}
    (row,) = panscan.apply([{"question": "q"}], model=model, generation={"json_schema": {"type": "object"}})
    assert row["error"].endswith("No JSON,\nsorry")


def test_it_works_inside_an_event_loop_and_leaves_the_callers_settings_alone(checkpoint, monkeypatch):
    def settings():
        loggers = [(one.level, list(one.handlers)) for one in map(logging.getLogger, (None, "transformers"))]
        signals = list(map(signal.getsignal, (signal.SIGINT, signal.SIGTERM)))
        bars = transformers.logging.is_progress_bar_enabled()
        return dict(os.environ), loggers, signals, bars, Image.MAX_IMAGE_PIXELS, list(warnings.filters)

    async def notebook():
        return panscan.apply(rows()[:1], model=name, **SHORT)

    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10**7)
    reply, before = expected(name := checkpoint("gemma3"), 0, QUESTIONS[0]), settings()
    assert (asyncio.run(notebook())[0]["response"], settings()) == (reply, before)
    assert (panscan.run, panscan.Config, panscan.RunResult) == (pipeline.run, pipeline.Config, pipeline.RunResult)


@pytest.mark.ray
def test_a_ray_dataset_stays_lazy_and_goes_on_through_the_users_own_stages(server):
    import ray.data

    server.routes[PATH] = lambda handler: says(str(handler.body["messages"][0]["content"][-1]))(handler)
    given = ray.data.range(20, override_num_blocks=2).map(lambda row: row | {"image": np.zeros((4, 5, 3), "uint8")})
    model = {"name": "m", "engine": "openai", "base_url": f"{server.url}/v1"}
    answers = panscan.apply(given, model=model, prompt="number {{ 60 // id }}")
    assert (isinstance(answers, ray.data.Dataset), server.requests) == (True, {})
    first, *rest = answers.select_columns(["id", "response", "error"]).take_all()
    assert (first["response"], first["error"][:10]) == (None, "bad_prompt")
    assert [row["response"] for row in rest] == [
        str({"type": "text", "text": f"number {60 // n}"}) for n in range(1, 20)
    ]


def test_a_damaged_image_fails_its_row_alone_and_grey_pixels_are_an_image(session):
    cut = Image.open(io.BytesIO(encoded(picture(0, (400, 300)), "JPEG")[:-2000]))
    answers = session.apply(
        [{"image": cut}, *({"image": np.zeros(shape, "uint8")} for shape in ((9, 9), (1, 9, 9)))], prompt="what"
    )
    assert [row["error"] and row["error"][:12] for row in answers] == ["broken_image", None, None]


@pytest.mark.parametrize(
    ("column", "first", "second"),
    [
        ("image", {"decode": {"pdf_dpi": 9}}, {"decode": {"pdf_dpi": 200}}),
        ("video", {"video": {"num_frames": 2}}, {"video": {"num_frames": 4}}),
    ],
)
def test_a_session_gives_each_setting_the_reply_of_a_fresh_one(checkpoint, tmp_path, column, first, second):
    picture(3, (300, 300)).save(tmp_path / "image.pdf")
    files = {"image": tmp_path / "image.pdf", "video": write_clip(tmp_path / "video.mp4")}
    data, name = [{column: str(files[column]), "question": "what"}], checkpoint("qwen2.5-vl")
    generation = {"max_new_tokens": 12}
    with panscan.Session(name, generation=generation) as model:
        before, after = model.apply(data, **first), model.apply(data, **second)
    assert before != after == panscan.apply(data, model=name, generation=generation, **second)
