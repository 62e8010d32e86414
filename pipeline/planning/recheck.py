"""Decides on rows whose quick fingerprints differ from their results': has what the model saw changed?

Each row is composed again and compared with the conversation and image hashes that its result holds. So only what
reaches the model counts, whatever the prompt's template does with the columns.
"""

import asyncio
import hashlib
import json
import pickle
import sqlite3
import weakref
from collections.abc import Iterable, Iterator
from itertools import zip_longest
from typing import Any

import pyarrow as pa

from pipeline.store import rewriting, schema
from pipeline.store.fingerprint import NO_FINGERPRINT, exact_matches, stored_form
from pipeline.store.id_index import Keys, keys_of, merged
from pipeline.store.output import Output
from stages.chat.filters import FilterByImages
from stages.chat.render import split_at
from stages.core.apply import apply_concurrently
from stages.core.conversation import Message, Text
from stages.core.errors import RowError
from stages.core.meter import Meter
from stages.core.record import Picture, Record
from stages.io.address import redact_address, scheme_of, without_query
from stages.io.credentials import mask_widely
from stages.io.event_loop import BackgroundLoop
from stages.media.fetch import Fetch, FetchOptions
from stages.media.pages import split_page

_COMPARED = ["id", "messages", "image_info", "prompt", "input", "fingerprint", "video_info"]
_AT_ONCE = 32  # rows whose images are read together
_Stored = dict[str, Any]


class Recheck:
    def __init__(self, output: Output, fetch: FetchOptions, read_back: tuple[str, ...] = ()) -> None:
        """`read_back` names the columns that the engine takes from a row's `input`."""
        self._output = output
        self._fetch = fetch.model_copy(update={"retries": 0})  # the next run checks again what it cannot read now
        self._read_back = read_back
        self._index = sqlite3.connect("", check_same_thread=False)  # a temporary file, so memory stays flat
        weakref.finalize(self, self._index.close)
        self._index.execute("create table touched (id primary key, record)")
        self._index.execute("create table updates (id primary key, input, addresses, fingerprint)")
        self.changed = keys_of([])  # sorted
        self.unchecked = 0  # results that stay because an image cannot be read
        self.first_unchecked = ""
        self.new_inputs = 0  # results that stay, and get another `input`
        self.stale_parts: dict[str, None] = {}  # those with rows to bring up to date
        self.changed_parts: dict[str, None] = {}

    def judge(self, touched: Iterable[Record]) -> None:
        """Changes nothing in the folder."""
        rows = ((record.id, pickle.dumps(_without_bytes(record))) for record in touched)
        if not self._index.executemany("insert or ignore into touched values (?, ?)", rows).rowcount:
            return
        changed: list[Keys] = []
        fetch = Fetch(self._fetch, Meter())
        with BackgroundLoop() as loop:
            try:
                for part in self._output.parts("data"):
                    for pairs in self._pairs(part):
                        same = loop.run(self._compare_all(part, pairs, fetch))
                        if not all(same):
                            changed.append(keys_of(r.id for (r, _), kept in zip(pairs, same, strict=True) if not kept))
                            self.changed_parts[part] = None
            finally:
                loop.run(fetch.close())
        self.changed = merged(changed)

    def refresh(self) -> None:
        """Brings the `input`, image addresses and fingerprints of the results that stay up to date."""
        for part in self.stale_parts:
            rewriting.write_batches(self._output, part, map(self._refreshed, self._output.batches(part, rows=1024)))

    def _pairs(self, part: str) -> Iterator[list[tuple[Record, _Stored]]]:
        if not any(self._look_up("touched", batch) for batch in self._output.batches(part, ["id"], 512)):
            return
        for batch in self._output.batches(part, _COMPARED, _AT_ONCE):
            if found := self._look_up("touched", batch):
                yield [(pickle.loads(found[row["id"]][0]), row) for row in batch.to_pylist() if row["id"] in found]

    def _look_up(self, table: str, batch: pa.RecordBatch) -> dict[str, list[Any]]:
        ids = batch["id"].to_pylist()
        found = self._index.execute(f"select * from {table} where id in ({','.join('?' * len(ids))})", ids)
        return {row_id: rest for row_id, *rest in found}

    async def _compare_all(self, part: str, pairs: list[tuple[Record, _Stored]], fetch: Fetch) -> list[bool]:
        return await asyncio.gather(*(self._stays(part, record, row, fetch) for record, row in pairs))

    async def _stays(self, part: str, record: Record, row: _Stored, fetch: Fetch) -> bool:
        if record.failure:  # a TIFF is opened to count its pages, so it can be unreadable this early
            if unreadable := record.failure.kind == "unreadable":
                self._note_unchecked(record.id, record.failure.message)
            return unreadable
        if len(record.images) != len(row["image_info"]):
            return False
        if not await self._same_clips(record, row, fetch):
            return False
        for picture, info in zip(record.images, row["image_info"], strict=True):
            if not picture.address and picture.sha256 != info["sha256"]:
                return False
            picture.sha256 = info["sha256"]
            picture.width, picture.height = info["width"], info["height"]
        try:
            FilterByImages()(record)
        except RowError:
            return False
        same_columns = exact_matches(record, row["fingerprint"])
        if not same_columns and not self._asks_the_same(record, row):
            return False

        assert record.fingerprint
        then = [item["image"] for turn in row["messages"] for item in turn["content"] if item["type"] == "image"]
        to_read = []
        for picture, before in zip(record.images, then, strict=True):
            if not (now := schema.address_of(picture)) or not picture.address:
                continue
            if split_page(now)[1] != split_page(before)[1]:
                return False
            watched = picture.address in record.fingerprint.files
            if watched or not (same_columns or (now == before and redact_address(picture.address) == picture.address)):
                same_name = same_columns or _name(now) == _name(before)
                if scheme_of(now) != "file" and _name(without_query(now)) != _name(without_query(before)):
                    return False  # not worth a download on the driver
                whole = Picture(picture.address, confined_to=picture.confined_to)
                to_read.append((picture, same_name, Record(record.id, images=[whole])))
        await apply_concurrently(fetch, [probe for _, _, probe in to_read])
        for picture, same_name, probe in to_read:
            if not same_name if probe.failure else probe.images[0].sha256 != picture.sha256:
                return False

        if failure := next((probe.failure for _, _, probe in to_read if probe.failure), None):
            self._note_unchecked(record.id, failure.message)
            if record.input != row["input"]:  # the old fingerprint must not match the new input
                self._update(part, record, row, then, NO_FINGERPRINT[:16] + row["fingerprint"][16:])
        else:
            addresses = [schema.address_of(picture) or f"sha256:{picture.sha256}" for picture in record.images]
            self._update(part, record, row, addresses, stored_form(record)[:32] + row["fingerprint"][32:])
        return True

    async def _same_clips(self, record: Record, row: _Stored, fetch: Fetch) -> bool:
        """A local clip goes by its content, unless it cannot be read now, and a remote one by its address."""
        parts = [item for turn in row["messages"] for item in turn["content"] if item["type"] == "video"]
        if len(parts) != len(record.videos):
            return False
        for clip, info in zip_longest(record.videos, row.get("video_info") or []):  # format 1 has none
            moved = not info or schema.address_of(clip) != info["path"]
            if clip.address and scheme_of(clip.address) == "file":
                await apply_concurrently(fetch, [probe := Record(record.id, videos=[clip])])
                if probe.failure and not moved:
                    self._note_unchecked(record.id, probe.failure.message)
            if info and not moved:
                clip.sha256 = clip.sha256 or info["sha256"]
            if info and clip.sha256 != info["sha256"]:
                return False
        return "video_info" in row or not parts or exact_matches(record, row["fingerprint"])

    def _asks_the_same(self, record: Record, row: _Stored) -> bool:
        if record.columns is not None:  # a function may read any column
            return False
        now, then = json.loads(record.input), json.loads(row["input"])
        # A line of an OpenAI batch has its own settings in `body`.
        names = (*self._read_back, *["body"] * bool(record.generation), *["tools"] * record.is_chat)
        if any(now.get(name) != then.get(name) for name in names):
            return False
        stored = [(turn["role"], [item["text"] for item in turn["content"]]) for turn in row["messages"]]
        messages = _marked(record, stored[0][1], row["prompt"]) if record.raw else record.messages
        return stored == [(turn.role, [text for _, text in schema.stored_parts(turn)]) for turn in messages]

    def _note_unchecked(self, row_id: str, cause: str) -> None:
        self.unchecked += 1
        self.first_unchecked = self.first_unchecked or f"{row_id}: {cause}"

    def _update(self, part: str, record: Record, row: _Stored, addresses: list[str], fingerprint: str) -> None:
        values = record.id, record.input, json.dumps(addresses), fingerprint
        self._index.execute("insert or replace into updates values (?, ?, ?, ?)", values)
        self.new_inputs += record.input != row["input"]
        self.stale_parts[part] = None

    def _refreshed(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        if not (updates := self._look_up("updates", batch)):
            return batch
        rows = batch.to_pylist()
        for row in (row for row in rows if row["id"] in updates):
            row["input"], addresses, row["fingerprint"] = updates[row["id"]]
            items = [item for turn in row["messages"] for item in turn["content"] if item["type"] == "image"]
            for item, image, address in zip(items, row["images"], json.loads(addresses), strict=True):
                if image["path"] and not address.startswith("sha256:"):
                    item["image"] = image["path"] = address
        return pa.RecordBatch.from_pylist(rows, batch.schema)


def _without_bytes(record: Record) -> Record:
    for picture in record.media:
        if picture.data is not None:
            picture.sha256, picture.data = hashlib.sha256(picture.data).hexdigest(), None
    return record


def _name(address: str) -> str:
    """The file's name, which stays the same when a dataset moves."""
    return mask_widely(address).rpartition("/")[2]


def _marked(record: Record, texts: list[str | None], prompt: str) -> list[Message]:
    """A raw prompt is stored cut at the model's image marker, which is what the stored texts lack of the whole."""
    (message,) = record.messages
    if not (markers := texts.count(None)) or not all(isinstance(part, Text) for part in message.parts):
        return record.messages
    start, length = len(texts[0] or ""), (len(message.text) - len("".join(filter(None, texts)))) // markers
    if length < 1 or not (marker := message.text[start : start + length]) or marker not in prompt:
        return record.messages
    return [Message("user", tuple(piece for part in message.parts for piece in split_at(marker, part)))]
