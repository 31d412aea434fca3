"""Turns labelled videos into samples: reads their annotations and features or frames, and cuts them up."""
