"""`ds-train scan` decodes every frame of a collection and reports the files that have problems."""
