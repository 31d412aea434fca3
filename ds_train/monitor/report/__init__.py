"""Builds the page of `ds-train report`: one HTML file that needs no other file, network or script."""
