"""Scenes in the folder format of Robo3R-4M."""
