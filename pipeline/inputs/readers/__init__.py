"""A reader for each input format. `pipeline.inputs.table` lists them."""
