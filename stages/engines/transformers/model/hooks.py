"""Where the engine enters the model's own `forward`: at attention, and at the output layer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from stages.engines.transformers import internals
from stages.engines.transformers.model.anatomy import UnsupportedError

_NAME = "panscan"


class MaskRule(NamedTuple):
    """The model's own mask, left as a function of (batch, head, query index, key index)."""

    allows: Callable[[Any, Any, Tensor, Tensor], Tensor]
    window: int | None


class Call(NamedTuple):
    """The step's new tokens at one layer."""

    module: Any
    query: Tensor  # [tokens, heads, dim]
    key: Tensor  # [tokens, kv heads, dim]
    value: Tensor
    scale: float
    rule: Any = None  # a MaskRule, unless the model makes its mask by other means
    window: int | None = None
    cap: float | None = None  # on the scores
    sinks: Tensor | None = None  # [tokens, heads]: the score of one more key, which has no value
    picked: Tensor | None = None  # [tokens, picks]: the only keys that each token sees, padded with -1
    bias: Tensor | None = None  # [heads, tokens, keys], as if all tokens were one row


@dataclass
class _Step:
    attend: Callable[[int, Call], Tensor]  # from the layer's number and its call, to [tokens, heads, value dim]
    wanted: Tensor | None  # the tokens whose logits are needed, if not all
    layer: int = -1


_step: ContextVar[_Step] = ContextVar("step")


@contextmanager
def installed(model: Any) -> Iterator[None]:
    before = internals.text_attention(model)
    internals.set_text_attention(model, _NAME)
    try:
        with model.get_output_embeddings().register_forward_pre_hook(_keep_wanted):
            yield
    finally:
        internals.set_text_attention(model, before)


@contextmanager
def during(attend: Callable[[int, Call], Tensor], wanted: Tensor | None = None) -> Iterator[None]:
    token = _step.set(_Step(attend, wanted))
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


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(
    _NAME, lambda *, mask_function, local_size=None, **_: MaskRule(mask_function, local_size)
)
