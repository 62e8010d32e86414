"""Routes for a mock of an OpenAI-compatible server."""

import json

from tests.support.servers import status

PATH = "/v1/chat/completions"


def says(content="fine", finish_reason="stop", usage=(7, 3), **more):
    choice = {"message": {"role": "assistant", "content": content}, "finish_reason": finish_reason} | more
    counts = {"usage": {"prompt_tokens": usage[0], "completion_tokens": usage[1]}} if usage else {}
    return status(200, json.dumps({"choices": [choice]} | counts).encode())
