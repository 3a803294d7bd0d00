"""Several ranks: where this one stands, what they tell each other, and sharded tensors."""
