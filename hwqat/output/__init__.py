"""What a run leaves: its folder, its report, and files that appear whole."""
