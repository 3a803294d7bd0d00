"""torchtune's configs, translated by rule. Nothing that one names is ever imported."""
