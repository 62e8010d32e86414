"""Cuts a prompt into the pieces by which its KV cache can be shared."""

import hashlib

import numpy as np

from stages.core.request import Chunk, Tile

_TEXT_TOKENS = 16


def chunks_of(token_ids: list[int], tiles: list[Tile], image_token_id: int | None) -> list[Chunk]:
    """Chunks end after each run of image tokens, which may see one another, and every few tokens of text.

    The last token is in none: its logits are needed, so it is always computed.
    """
    ids = np.array(token_ids)
    edges = np.flatnonzero(np.diff(ids == image_token_id, prepend=False, append=False)).tolist()
    ends: list[tuple[int, int]] = []  # with the number of tiles up to there
    start = used = 0
    for run_start, run_end in [*zip(edges[::2], edges[1::2], strict=True), (len(ids), len(ids))]:
        ends += [(end, used) for end in range(start + _TEXT_TOKENS, run_start + 1, _TEXT_TOKENS)]
        left = run_end - run_start
        while left > 0:
            left -= tiles[used].tokens
            used += 1
        ends.append((start := run_end, used))
    chunks = [Chunk(b"", 0, 0)]
    for end, tile_count in ends:
        if end < len(ids):
            last = chunks[-1]
            pixels = b"".join(tile.key for tile in tiles[last.tiles : tile_count])
            chunks.append(
                Chunk(hashlib.sha256(last.key + ids[last.end : end].tobytes() + pixels).digest(), end, tile_count)
            )
    return chunks[1:]
