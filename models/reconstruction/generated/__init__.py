"""Generates small tabletop scenes with exact labels, for the tiny config and for trying things out."""
