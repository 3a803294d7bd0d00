"""Starting a run: finding the recipe, reading its config and choosing the device."""
