"""Which engines honour which keys. A key that is set for another engine is refused by name."""

from typing import Any

from pydantic import BaseModel

_LOCAL = ("transformers", "vllm")
_ONLY: dict[tuple[str, ...], list[str]] = {
    _LOCAL: [
        "model.revision",
        "model.dtype",
        "model.processor",
        "model.chat_template_kwargs",
        "prompt.raw",
        "prompt.assistant",
        "prompt.allow_control_tokens",
        "generation.top_k",
        "generation.repetition_penalty",
        "generation.stop_on_repetition",
        "generation.second_try.top_k",
        "generation.second_try.repetition_penalty",
        "output.token_ids",
        "resources.gpus_per_engine",
        "resources.max_batch",
        "resources.kv_cache_gb",
        "resources.cuda_graphs",
    ],
    ("transformers",): [
        "generation.rank",
        "resources.prefix_cache_gb",
        "resources.feature_cache_gb",
        "resources.engine_threads",
    ],
    ("vllm", "openai"): ["model.engine_args"],
    ("openai",): [
        "model.base_url",
        "model.api_key_env",
        "resources.concurrency",
        "resources.requests_per_minute",
        "resources.request_timeout",
        "resources.request_retries",
    ],
}
KEYS = {key: engines for engines, keys in _ONLY.items() for key in keys}
_ASK_NOTHING = [("generation.stop_on_repetition", False), ("resources.gpus_per_engine", 0)]
# In `model.engine_args`, these would undo a key of ours, or put a secret into run.json.
_OURS = {
    "vllm": {
        "model": "model.name",
        "tokenizer": "model.name",
        "revision": "model.revision",
        "dtype": "model.dtype",
        "mm_processor_kwargs": "model.processor",
        "tensor_parallel_size": "resources.gpus_per_engine",
        "hf_token": "HF_TOKEN in the environment",
    },
    "openai": {"model": "model.name", "messages": "prompt", "api_key": "model.api_key_env", "stream": "", "n": ""},
}


def check_support(config: Any) -> None:
    engine = config.model.engine
    if refused := [key for key, engines in KEYS.items() if engine not in engines and _is_set(config, key)]:
        raise ValueError(f"model.engine is {engine}, which cannot honour {', '.join(refused)}")
    if engine == "openai" and not config.model.base_url:
        raise ValueError("model.base_url is required for the openai engine, such as http://localhost:8000/v1")
    for name, instead in _OURS.get(engine, {}).items():
        if name in config.model.engine_args:
            raise ValueError(f"model.engine_args cannot hold {name}" + (f": use {instead}" if instead else ""))
    if config.generation.constrained and config.prompt.assistant:
        raise ValueError("prompt.assistant cannot go with generation.json_schema or generation.choices")


def _is_set(section: BaseModel, key: str) -> bool:
    *path, name = key.split(".")
    for step in path:
        if (section := getattr(section, step)) is None:
            return False
    value, default = getattr(section, name), type(section).model_fields[name].get_default(call_default_factory=True)
    return value != default and (key, value) not in _ASK_NOTHING
