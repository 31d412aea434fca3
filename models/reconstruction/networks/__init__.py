"""Defines the layers of Robo3R. Their attributes have the names that the original's checkpoints use."""
