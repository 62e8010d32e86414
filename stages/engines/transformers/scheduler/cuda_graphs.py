"""Replays the decode step as a CUDA graph, which spares the host hundreds of kernel launches for each token."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

# Records what a function does to its tensor, and returns a function that does it again.
Capture = Callable[[Callable[[Tensor], None], Tensor], Callable[[], None]]

_FEWEST_ROWS = 16  # fewer take as long, since the time goes into reading the weights


class Graphs:
    """One graph for each bucket of rows, all captured at the start."""

    def __init__(self, step: Callable[[Tensor], Tensor], capture: Capture, filler: Tensor, logits: Tensor) -> None:
        """`step` maps a `PackedBatch.state` of singles to logits. `filler` is the column for the spare rows."""
        self._filler = filler
        self._logits = logits  # [most rows, vocabulary]: all graphs write here, so none holds an output of its own
        self._sizes = sorted({min(_bucket(rows + 1), len(logits)) for rows in range(len(logits))})
        self._graphs: dict[int, tuple[Tensor, Callable[[], None]]] = {}
        for rows in reversed(self._sizes):  # the smaller ones then fit into the memory of the first
            state = filler.repeat(1, rows)
            self._graphs[rows] = state, capture(partial(self._run, step), state)

    def __call__(self, state: Tensor) -> Tensor:
        """The result holds until the next call."""
        live = state.shape[1]
        inputs, replay = self._graphs[self._sizes[bisect_left(self._sizes, live)]]
        inputs[:, :live], inputs[:, live:] = state, self._filler
        replay()
        return self._logits[:live]

    def _run(self, step: Callable[[Tensor], Tensor], state: Tensor) -> None:
        self._logits[: state.shape[1]] = step(state)


def _bucket(rows: int) -> int:
    """The next of 16, 32, 48, ... 128, 160, 192, 224, 256, 320, ...: few graphs, and few spare rows."""
    step = max(_FEWEST_ROWS, 1 << max(0, (rows - 1).bit_length() - 3))
    return -(-rows // step) * step


def capture_for(device: torch.device) -> Capture | None:
    if device.type != "cuda":
        return None
    pool = torch.cuda.graph_pool_handle()  # graphs never run at once, so they share their working memory
    stream = torch.cuda.Stream()

    def capture(step: Callable[[Tensor], None], inputs: Tensor) -> Callable[[], None]:
        # One run first, for libraries to set up.
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step(inputs)
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
            step(inputs)
        return graph.replay

    return capture
