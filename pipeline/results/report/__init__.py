"""One page of HTML about a run, or about two."""
