"""The output folder: its columns, parts, lock, journal, compaction and manifest."""
