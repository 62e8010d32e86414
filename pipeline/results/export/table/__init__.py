"""The results as one flat table, which `load` gives, and the formats that hold it."""
