"""Sends a run's metrics and previews to Weights & Biases and TensorBoard.

Each dashboard has a separate process, its feeder, which reads them from the run's folder. So a dashboard
cannot block training, crash it, or draw from its random generators. feeder.py is that process, and feeding.py
starts and stops it.
"""
