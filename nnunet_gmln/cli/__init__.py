"""The `nnunet-gmln` command: one thin module a subcommand, with heavy imports inside its function."""
