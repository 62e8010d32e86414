"""Routes for a mock of an OpenAI-compatible server."""

import json

from stages.engines.openai.sight import QUESTION
from tests.support.servers import status

PATH = "/v1/chat/completions"
KEY = "sk-hunter2"
ASK = {"question": "q"}


def says(content="fine", finish_reason="stop", usage=(7, 3), **more):
    choice = {"message": {"role": "assistant", "content": content}, "finish_reason": finish_reason} | more
    counts = {"usage": {"prompt_tokens": usage[0], "completion_tokens": usage[1]}} if usage else {}
    return status(200, json.dumps({"choices": [choice]} | counts).encode())


def answers(**choice):
    return status(200, json.dumps({"choices": [choice]}).encode())


def refuses(number, message, **fields):
    return status(number, json.dumps({"error": {"message": message} | fields}).encode())


def is_trial(handler):
    """Whether the request is panscan's own, with no row in it."""
    content = handler.body["messages"][0]["content"]
    return content == "Say hello." or (isinstance(content, list) and content[-1].get("text") == QUESTION)
