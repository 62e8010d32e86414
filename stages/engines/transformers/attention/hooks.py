"""Where the engine enters the model's own `forward`: at attention, and at the output layer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from stages.engines.transformers import internals
from stages.engines.transformers.attention.layer_specs import UnsupportedError

_NAME = "panscan"


class Call(NamedTuple):
    """The step's new tokens at one layer."""

    module: Any
    query: Tensor  # [tokens, heads, dim]
    key: Tensor  # [tokens, kv heads, dim]
    value: Tensor
    scale: float
    mask: Any = None
    window: int | None = None
    cap: float | None = None  # on the scores
    sinks: Tensor | None = None  # [tokens, heads]: the score of one more key, which has no value
    picked: Tensor | None = None  # [tokens, picks]: the only keys that each token sees, padded with -1
    bias: Tensor | None = None  # [heads, tokens, keys of the longest row]


@dataclass
class _Step:
    attend: Callable[[int, Call], Tensor]  # from the layer's number and its call, to [tokens, heads, value dim]
    wanted: Tensor | None  # the tokens whose logits are needed, if not all
    make_mask: Callable[..., Tensor] | None  # a step needs none of the model's masks
    layer: int = -1


_step: ContextVar[_Step] = ContextVar("step")


@contextmanager
def installed(model: Any) -> Iterator[None]:
    heads = (part.get_output_embeddings() for part in model.modules() if isinstance(part, PreTrainedModel))
    if (head := next(filter(None, heads), None)) is None:
        raise UnsupportedError("it names no output layer")
    before = internals.text_attention(model)
    internals.set_text_attention(model, _NAME)
    try:
        with head.register_forward_pre_hook(_keep_wanted):
            yield
    finally:
        internals.set_text_attention(model, before)


@contextmanager
def during(
    attend: Callable[[int, Call], Tensor], wanted: Tensor | None = None, make_mask: Callable[..., Tensor] | None = None
) -> Iterator[None]:
    token = _step.set(_Step(attend, wanted, make_mask))
    try:
        yield
    finally:
        _step.reset(token)


def _keep_wanted(_: Any, inputs: tuple[Tensor, ...]) -> Tensor | None:
    wanted = _step.get().wanted
    return None if wanted is None else inputs[0].index_select(1, wanted)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    if not hasattr(module, "layer_idx"):  # it keeps no keys, so it mixes something other than tokens
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **options)
    if options.get("block_indices") is not None:
        raise UnsupportedError("its attention picks whole blocks of keys")
    query, key, value = query[0].transpose(0, 1), key[0].transpose(0, 1), value[0].transpose(0, 1)
    if (sinks := options.get("sinks")) is not None:
        sinks = sinks[0, :, :, 0].T
    elif (sinks := options.get("s_aux")) is not None:
        sinks = sinks.expand(len(query), -1)
    picked, bias = (None if (term := options.get(name)) is None else term[0] for name in ("indices", "position_bias"))
    scale = options.get("scaling") or query.shape[2] ** -0.5
    terms = options.get("sliding_window"), options.get("softcap"), sinks, picked, bias
    step = _step.get()
    step.layer += 1
    return step.attend(step.layer, Call(module, query, key, value, scale, attention_mask, *terms))[None], None


def _mask(**arguments: Any) -> Tensor | None:
    return make(**arguments) if (make := _step.get().make_mask) else None


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, _mask)
