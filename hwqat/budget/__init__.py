"""`quant.size`: choosing a scheme for each layer so that the model fits a size."""
