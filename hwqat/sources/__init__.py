"""Opening the model that the user names: its files, its adapter, and what is refused."""
