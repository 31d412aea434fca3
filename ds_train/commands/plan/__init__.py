"""`ds-train plan` estimates a job's memory, without a GPU and without allocating the model's weights."""
