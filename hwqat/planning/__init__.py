"""Deciding what a run will do, and refusing what cannot work, before any weight is read."""
