"""Loads weights from any source (a run, an export, another library's file), and writes exports."""
