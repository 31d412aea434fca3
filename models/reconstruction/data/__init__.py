"""Reads scenes in the folder format of the Robo3R-4M data set, which docs/reconstruction.md describes."""
