"""Replays the decode step as a CUDA graph, which spares the host hundreds of kernel launches for each token."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from stages.engines.request import Array
from stages.engines.transformers.attention import Band
from stages.engines.transformers.scheduler import bucket
from stages.engines.transformers.tiles import to_device
from stages.lru import Lru

Step = Callable[[Tensor, int, list[Band]], Tensor]
# Records what a function does to its tensor, and returns a function that does it again.
Capture = Callable[[Callable[[Tensor], None], Tensor], Callable[[], None]]

_MOST_GRAPHS = 256
_LENGTH_STEP = 128


class Graphs:
    """One graph for each bucket of rows and of length. Spare rows are fed a token that lands in a free slot."""

    def __init__(self, step: Step, capture: Capture, capacity: int, logits: Tensor) -> None:
        self._step = step
        self._capture = capture
        self._capacity = capacity
        self._logits = logits  # [most rows, vocabulary]: all graphs write here, so none holds an output of its own
        self._graphs: Lru[tuple[int, int, int], tuple[Tensor, Callable[[], None]]] = Lru(_MOST_GRAPHS)

    def __call__(self, state: Array, width: int) -> Tensor:
        """`state` is as for `Runner.step`. The result holds until the next call."""
        live = state.shape[1]
        rows = min(bucket(live), self._capacity // width, len(self._logits))
        length = min(bucket(int(state[1].max()) + 1, _LENGTH_STEP), width)
        padded = to_device(np.pad(state, ((0, 0), (0, rows - live))), self._logits.device)
        if (graph := self._graphs.get((rows, width, length))) is None:

            def step(inputs: Tensor) -> None:
                self._logits[:rows] = self._step(inputs, width, [Band(0, rows, length)])

            graph = (fixed := padded.clone()), self._capture(step, fixed)
            self._graphs.put((rows, width, length), graph, 1)
        inputs, replay = graph
        inputs.copy_(padded)
        replay()
        return self._logits[:live]


def capture_for(device: torch.device) -> Capture | None:
    if device.type != "cuda":
        return None
    pool = torch.cuda.graph_pool_handle()  # graphs never run at once, so they share their working memory
    stream = torch.cuda.Stream()

    def capture(step: Callable[[Tensor], None], inputs: Tensor) -> Callable[[], None]:
        # One run first, for libraries to set up. It stores the same keys and values as the replay will.
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step(inputs)
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
            step(inputs)
        return graph.replay

    return capture
