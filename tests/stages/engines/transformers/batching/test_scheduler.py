"""The scheduler alone, with a list standing in for the cache."""

from hypothesis import given
from hypothesis import strategies as st

from stages.core.generation import GenerationOptions
from stages.core.request import Request
from stages.engines.transformers.batching.scheduler import Scheduler
from stages.engines.transformers.batching.sequence import Sequence


def sequence(prompt, new, name=""):
    return Sequence(Request(name, [0] * prompt, GenerationOptions(max_new_tokens=new)))


@given(
    rows=st.lists(st.tuples(st.integers(1, 150), st.integers(1, 30), st.integers(0, 40)), min_size=1, max_size=30),
    capacity=st.integers(180, 900),
    max_batch=st.integers(1, 8),
)
def test_every_row_finishes_and_always_finds_its_own_tokens_in_its_slot(rows, capacity, max_batch):
    scheduler = Scheduler(capacity, max_batch, prefill_tokens=100)
    cache = [None] * capacity
    arrivals = [(step, sequence(prompt, new, str(n))) for n, (prompt, new, step) in enumerate(rows)]
    finished = []
    for step in range(41 + 31 * len(rows)):
        for _, arrival in (pair for pair in arrivals if pair[0] == step):
            scheduler.add(arrival)
        admitted = scheduler.admit()
        for source, target, length in scheduler.take_moves():
            cache[target : target + length] = cache[source : source + length]
        assert len(scheduler.running) <= max_batch
        assert len(scheduler.running) * scheduler.width <= capacity == len(cache)
        for slot, running in enumerate(scheduler.running):
            base = slot * scheduler.width
            assert running.slot == slot
            assert cache[base : base + running.stored] == [(running.request.id, n) for n in range(running.stored)]
        for running in admitted or scheduler.running:
            running.stored = running.prompt_length + len(running.tokens)
            assert running.stored <= scheduler.width
            base = running.slot * scheduler.width
            cache[base : base + running.stored] = [(running.request.id, n) for n in range(running.stored)]
            running.tokens.append(0)
        ended = [s for s in scheduler.running if len(s.tokens) == s.request.options.max_new_tokens]
        scheduler.release(ended)
        finished += ended
    assert sorted(s.request.id for s in finished) == sorted(s.request.id for _, s in arrivals)


def test_a_finished_rows_slot_is_refilled_at_once():
    scheduler = Scheduler(1000, max_batch=2, prefill_tokens=100)
    first, second, third = (sequence(10, 10) for _ in range(3))
    for waiting in (first, second, third):
        scheduler.add(waiting)
    assert scheduler.admit() == [first, second]
    assert scheduler.admit() == []
    scheduler.release([first])
    assert scheduler.admit() == [third]


def test_slots_narrow_again_once_a_long_row_has_left():
    scheduler = Scheduler(640, max_batch=64, prefill_tokens=10_000)
    long = sequence(600, 10)
    for waiting in (long, *(sequence(20, 10) for _ in range(30))):
        scheduler.add(waiting)
    assert scheduler.admit() == [long]
    scheduler.release([long])
    assert len(scheduler.admit()) == 20
