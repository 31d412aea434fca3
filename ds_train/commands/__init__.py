"""The subcommands of `ds-train`, with one module or folder for each."""
