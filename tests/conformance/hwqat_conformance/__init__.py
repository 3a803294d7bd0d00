"""The conformance suite, which `hwqat backends check` runs: its checks, and their launch and report."""
