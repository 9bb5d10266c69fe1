"""One module per command. Each has a `command` function, or a Typer `app` of subcommands."""
