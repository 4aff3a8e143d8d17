"""Training rows: in memory, on disk, in batches, or spread over processes."""
