"""From files, data sets or the model's own writing to batches of tokens."""
