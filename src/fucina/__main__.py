"""`python -m fucina` is the `fucina` command."""

from fucina.cli import main

if __name__ == "__main__":
    main()
