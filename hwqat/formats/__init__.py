"""What hwqat reads and writes: models, reports and the output folder."""
