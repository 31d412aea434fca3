"""The layers of Robo3R, under the names that its checkpoints use."""
