"""The command line. It imports torch only once a command needs it."""
