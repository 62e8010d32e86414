"""The cache that is bounded by size."""

from hypothesis import given
from hypothesis import strategies as st

from stages.core.cache import SizedCache


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 150))))
def test_a_cache_never_holds_more_than_its_budget(puts):
    cache = SizedCache(100, lambda size: size)
    for key, size in puts:
        cache.put(key, size)
        assert sum(cache.get(other) or 0 for other in range(10)) <= 100
