"""Runs `python -m edge`."""

from edge.cli.entry import main

main()
