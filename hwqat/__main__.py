"""`python -m hwqat`, which is how torchrun starts each rank."""

from hwqat.cli.main import main

main(prog_name="hwqat")
