"""`ds-train plan`: the memory of a job, worked out without a GPU and without the weights."""
