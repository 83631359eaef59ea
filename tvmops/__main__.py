"""`python -m tvmops` is the `tvmops` command."""

from tvmops.cli.main import main

if __name__ == "__main__":
    main()
