"""The `tcr` command: one thin module for each subcommand."""
