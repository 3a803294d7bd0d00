"""The typed config: its schema, and how files and overrides become one."""
