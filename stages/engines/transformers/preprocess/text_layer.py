"""Sends the text layer of a row's PDF pages along with it, for the engine to draft from. The model never sees it."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from stages.core.cache import SizedCache
from stages.core.errors import RowError
from stages.core.record import Media, Record
from stages.media.content import content_of
from stages.media.pages import pdf_page_text

_CACHE_TOKENS = 2**16


class TextLayer:
    name = "preprocess"

    def __init__(self, tokenizer: Any, vocabulary: int) -> None:
        self._tokenizer = tokenizer
        # A page may spell out a token that was added to the tokenizer, and that the model has no embedding for.
        self._vocabulary = min(tokenizer.vocab_size, vocabulary)
        self._recent: SizedCache[Hashable, list[int]] = SizedCache(_CACHE_TOKENS, lambda ids: len(ids) + 1)

    def __call__(self, record: Record) -> None:
        if (request := record.request) and (pages := [one for one in record.images if one.is_pdf]):
            ids = [token for page in pages for token in self._tokens(page) if token != request.image_token_id]
            record.request = replace(request, text_layer=ids)

    def _tokens(self, page: Media) -> list[int]:
        if (ids := self._recent.get(page.key)) is None:
            try:
                with content_of(page) as stream:
                    text = " ".join(pdf_page_text(stream, page.page).split())
            except RowError:  # the page has been rendered, and drafts must not decide whether a row has a reply
                return []
            ids = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
            self._recent.put(page.key, ids := [token for token in ids if token < self._vocabulary])
        return ids
