"""Sizes the actor pools to the cluster, and refuses sizes with which Ray would wait for ever."""

import math
from dataclasses import dataclass

from pydantic import Field

from stages.engines.options import EngineOptions
from stages.errors import UsageError

READER_CPUS = 0.25
_LEAST_CPUS_PER_ACTOR = 0.2


class ResourceOptions(EngineOptions):
    fetch_actors: int | None = Field(None, ge=1)
    cpu_actors: int | None = Field(None, ge=1)
    engine_actors: int | None = Field(None, ge=1)
    block_rows: int | None = Field(None, ge=1)


@dataclass(frozen=True)
class Node:
    cpus: float
    gpus: float = 0


@dataclass(frozen=True)
class Pool:
    actors: int
    calls: int  # blocks that each actor works on at once


@dataclass(frozen=True)
class Plan:
    readers: int
    fetch: Pool
    cpu: Pool
    engine: Pool
    cpus_per_actor: float
    gpus_per_engine: float
    engine_threads: int
    block_rows: int


def plan_resources(options: ResourceOptions, nodes: list[Node], rows: int) -> Plan:
    cpus, gpus = sum(node.cpus for node in nodes), sum(node.gpus for node in nodes)
    share = options.gpus_per_engine if options.gpus_per_engine is not None else float(gpus > 0)
    block_rows = options.block_rows or (32 if share else 8)
    blocks = math.ceil(rows / block_rows)
    hosts = [node for node in nodes if node.cpus]
    room = int(gpus) * int(1 / share) if share else len(hosts)
    engines = options.engine_actors or max(1, min(room, blocks))
    if share and engines > room:
        raise UsageError(
            f"resources: {engines} engine actor(s) with {share:g} GPU each would wait for ever on a cluster with "
            f"{gpus:g} GPU(s); lower resources.engine_actors or resources.gpus_per_engine"
        )

    readers = max(2, int(cpus) // 16)
    free = cpus - math.ceil(readers * READER_CPUS)
    fetchers = options.fetch_actors or min(math.ceil(cpus / 16) or 1, blocks)
    # With no GPU the engine needs the cores, and preparing a row costs far less than answering it.
    workers = options.cpu_actors or max(1, min(int(free - fetchers - engines if share else cpus / 8), blocks))
    actors = fetchers + workers + engines
    if actors * _LEAST_CPUS_PER_ACTOR > free:
        raise UsageError(
            f"resources: {actors} actors ({fetchers} fetch, {workers} CPU, {engines} engine) would leave a cluster of "
            f"{cpus:g} CPU(s) nothing to read with, and the job would hang; "
            f"it has room for {max(0, int(free / _LEAST_CPUS_PER_ACTOR))}"
        )

    threads = 2 if share else int(min(node.cpus for node in hosts)) // math.ceil(engines / len(hosts))
    # A block leaves only with its slowest row, so the engine needs many more rows at hand than it has slots.
    calls = max(8, math.ceil(2 * options.batch_limit(gpu=share > 0) / block_rows))
    return Plan(
        readers=readers,
        fetch=Pool(fetchers, calls=16),
        cpu=Pool(workers, calls=1),
        engine=Pool(engines, calls),
        cpus_per_actor=100 // math.ceil(actors / free) / 100,  # even shares pack well on any node
        gpus_per_engine=share,
        engine_threads=options.engine_threads or max(1, threads),
        block_rows=block_rows,
    )
