"""`ds-train train` starts a job's processes, each of which trains as one rank."""
