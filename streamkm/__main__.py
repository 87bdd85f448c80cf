"""The entry point for `python -m streamkm`."""

from streamkm.cli import main

main()
