"""A training job: `run` sets it up and starts `loop`, which calls `step` and `evaluation`."""
