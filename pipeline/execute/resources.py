"""Sizes the actor pools to the cluster, and refuses sizes with which Ray would wait for ever."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Literal, NamedTuple

from pydantic import Field, field_validator, model_validator

from stages.core.errors import UsageError
from stages.core.units import GIB, MIB
from stages.engines.options import EngineOptions

_READER_CPUS = 0.25
_LEAST_CPUS_PER_ACTOR = 0.2
FEWEST_BLOCK_ROWS = 8
# In an engine. A URL that hangs holds its row and its block for minutes, while others go by.
_ROWS_BEHIND_URLS, _BLOCKS_BEHIND_URLS = 4096, 256
_CPU_ACTORS_PER_ENGINE = 8  # the most that a pool grows to by default

_Count = Annotated[int, Field(ge=1)]
_Size = _Count | tuple[_Count, _Count] | None


class ResourceOptions(EngineOptions):
    executor: Literal["auto", "ray", "local"] = "auto"
    fetch_actors: _Count | None = None
    cpu_actors: _Size = None
    engine_actors: _Size = None
    parts: _Count = 1
    block_rows: _Count | None = None
    image_memory_gb: float | None = Field(None, gt=0)
    wait_minutes: float = Field(30, ge=0)

    @field_validator("cpu_actors", "engine_actors")
    @classmethod
    def _least_first(cls, size: _Size) -> _Size:
        if isinstance(size, tuple) and size[0] > size[1]:
            raise ValueError("a range is [least, most]")
        return size

    @model_validator(mode="after")
    def _has_pools_to_size(self) -> "ResourceOptions":
        if self.executor == "local" and self.pool_keys:
            raise ValueError(f"executor is local, which has no actor pools, so it does not support {self.pool_keys[0]}")
        return self

    @property
    def pool_keys(self) -> list[str]:
        """The keys that are set and that ask for Ray's actor pools."""
        pools = [key for key in ("fetch_actors", "cpu_actors", "engine_actors") if getattr(self, key)]
        return [f"resources.{key}" for key in pools + ["parts"] * (self.parts > 1)]


@dataclass(frozen=True)
class Node:
    cpus: float
    gpus: float = 0
    memory: float = math.inf


@dataclass(frozen=True)
class Pool:
    actors: int  # at the start
    most: int
    cpus: float  # that each one reserves


class Limit(NamedTuple):
    """On what one engine's rows hold."""

    rows: int
    bytes: int
    unsized_rows: int  # that are being fetched or prepared
    first_guess: int  # at one's bytes


@dataclass(frozen=True)
class ResourcePlan:
    readers: int
    reader_cpus: float
    fetch: Pool
    cpu: Pool
    engine: Pool
    gpus_per_engine: float
    engine_threads: int
    fetched: Limit  # of image files
    prepared: Limit  # of pixels
    engine_blocks: int  # that each engine works on at once
    block_rows: int | None  # None: by the job's pace
    engines_waiting: int  # for GPUs that the cluster does not have yet
    local: bool = False  # all in one process, so no pool can be resized
    parts: int = 1  # drivers
    part: int = 0

    @property
    def own_engines(self) -> Pool:
        """This part's share."""
        least, most = (len(range(self.part, size, self.parts)) for size in (self.engine.actors, self.engine.most))
        return replace(self.engine, actors=max(1, least), most=most)


def gpus_per_engine(options: ResourceOptions, nodes: list[Node]) -> float:
    return float(any(node.gpus for node in nodes)) if options.gpus_per_engine is None else options.gpus_per_engine


def plan_resources(
    options: ResourceOptions, nodes: list[Node], rows: int, can_grow: bool = False, has_urls: bool = False
) -> ResourcePlan:
    cpus, share = sum(node.cpus for node in nodes), gpus_per_engine(options, nodes)
    block_rows = options.block_rows or FEWEST_BLOCK_ROWS
    blocks = math.ceil(rows / block_rows)
    hosts = [node for node in nodes if node.cpus] or nodes
    room = sum(_engines_on(node, share) for node in nodes) if share else max(len(hosts), options.parts)
    engines, most_engines = _range(options.engine_actors or max(1, min(room, blocks)))
    if share and engines > room and not can_grow:
        raise UsageError(
            f"resources: {engines} engine actor(s) with {share:g} GPU each would wait for ever on a cluster with "
            f"{sum(node.gpus for node in nodes):g} GPU(s); lower resources.engine_actors or resources.gpus_per_engine"
        )

    readers, parts = max(2, int(cpus) // 16), min(options.parts, most_engines)
    free = cpus - math.ceil(readers * _READER_CPUS)
    fetchers = options.fetch_actors or min(math.ceil(cpus / 16) or 1, blocks)
    # With no GPU the engine needs the cores, and preparing a row costs far less than answering it.
    spare = max(1, min(int(free - fetchers - engines if share else cpus / 8), blocks))
    grown = max(spare, _CPU_ACTORS_PER_ENGINE * most_engines) if share and most_engines > engines else spare
    workers, most_workers = _range(options.cpu_actors or (spare, grown))
    actors = fetchers + workers + (min(engines, room) if share else engines)
    if actors * _LEAST_CPUS_PER_ACTOR > free:
        raise UsageError(
            f"resources: {actors} actors ({fetchers} fetch, {workers} CPU, {engines} engine) would leave a cluster of "
            f"{cpus:g} CPU(s) nothing to read with, and the job would hang; "
            f"it has room for {max(0, int(free / _LEAST_CPUS_PER_ACTOR))}"
        )

    each = 100 // math.ceil(actors / free) / 100  # even shares pack well on any node
    threads = 2 if share else int(min(node.cpus for node in hosts)) // math.ceil(most_engines / len(hosts))
    # A block leaves only with its slowest row, so the engine needs many more rows queued than it has slots.
    fetched, prepared = _limits(options, share, nodes, preparing=max(64, 4 * math.ceil(most_workers / most_engines)))
    behind_urls = min(_BLOCKS_BEHIND_URLS, blocks // most_engines) * has_urls
    return ResourcePlan(
        readers=max(2, readers // parts),
        # Where pools grow or nodes leave, actors may take every CPU. So readers ask for none, as GPU engines do.
        reader_cpus=0 if can_grow or (most_workers, most_engines) != (workers, engines) else _READER_CPUS,
        fetch=Pool(fetchers, fetchers, each),
        cpu=Pool(workers, most_workers, each),
        engine=Pool(engines, most_engines, 0 if share else each),
        gpus_per_engine=share,
        engine_threads=options.engine_threads or max(1, threads),
        fetched=fetched if has_urls else fetched._replace(rows=2 * prepared.rows),
        prepared=prepared,
        engine_blocks=max(8, math.ceil(prepared.rows / block_rows), behind_urls),
        block_rows=options.block_rows,
        engines_waiting=max(0, engines - room) if share else 0,
        parts=parts,
    )


def plan_local(options: ResourceOptions, node: Node) -> ResourcePlan:
    """One of each stage, in this process."""
    share = gpus_per_engine(options, [node])
    if share > node.gpus:
        raise UsageError(f"resources.gpus_per_engine is {share:g}, and this machine has {node.gpus:g} GPU(s)")
    one = Pool(actors=1, most=1, cpus=0)
    fetched, prepared = _limits(options, share, [node], preparing=2)
    return ResourcePlan(
        readers=1,
        reader_cpus=0,
        fetch=one,
        cpu=one,
        engine=one,
        gpus_per_engine=share,
        engine_threads=options.engine_threads or (2 if share else int(node.cpus)),
        fetched=fetched,
        prepared=prepared,
        engine_blocks=0,
        block_rows=None,
        engines_waiting=0,
        local=True,
    )


def _limits(options: ResourceOptions, share: float, nodes: list[Node], preparing: int) -> tuple[Limit, Limit]:
    rows = 2 * options.batch_limit(gpu=share > 0)  # a full batch, and as many queued
    for_a_gpu = min([10 * GIB, *(node.memory / node.gpus / 3 for node in nodes if node.gpus)])
    size = int(GIB * (options.image_memory_gb or 0) or for_a_gpu * min(1, share) or 0.3 * GIB)
    files, pixels = size // 5, size - size // 5
    started = max(_ROWS_BEHIND_URLS, 2 * rows)
    return Limit(started, files, started // 4, 2 * MIB), Limit(rows, pixels, preparing, pixels // 4)


def _engines_on(node: Node, share: float) -> int:
    return int(node.gpus // share) if share > 1 else int(node.gpus) * int(1 / share)


def _range(size: int | tuple[int, int]) -> tuple[int, int]:
    return size if isinstance(size, tuple) else (size, size)
