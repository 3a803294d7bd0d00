"""The built-in recipes, registered in the entry-point group `hwqat.recipes`."""
