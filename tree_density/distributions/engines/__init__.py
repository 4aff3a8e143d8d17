"""Ways to answer queries about rows with gaps: one for each kind of model."""
