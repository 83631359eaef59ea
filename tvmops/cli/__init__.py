"""The `tvmops` command, with one file for each subcommand."""
