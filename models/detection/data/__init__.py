"""Labelled videos as samples: their annotations, their features or frames, and how they are cut."""
