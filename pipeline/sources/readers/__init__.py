"""A reader for each input format. `pipeline.sources.table` lists them."""
