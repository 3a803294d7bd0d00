"""Schemes, their reference arithmetic, and the layers that train and run them."""
