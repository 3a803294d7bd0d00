"""The one trainer, its objectives, and the measurement of what it made."""
