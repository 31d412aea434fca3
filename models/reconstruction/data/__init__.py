"""Reads scenes in the format of the Robo3R-4M data set: a folder of pictures, depth and cameras for each."""
