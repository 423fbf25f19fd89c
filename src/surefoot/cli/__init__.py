"""The `surefoot` command: one module per subcommand."""
