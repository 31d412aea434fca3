"""Turns a config file and command-line overrides into a validated `Config`.

Start with load.py, which runs the steps in order, and schema.py, which defines the keys.
"""
