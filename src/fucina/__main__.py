"""`python -m fucina` is the `fucina` command."""

from fucina.cli import main

main()
