"""Starts the ranks of `ds-train train` on one machine or several, and restarts them after a crash.

A job whose ranks `deepspeed`, `torchrun` or `srun` starts uses none of this. It exists for the flags
of `ds-train train` that those launchers cannot serve:

- torchrun restarts after any status but 0, so it would repeat a config error (2) or a request for a requeue
  (75), and it reports both as 1. Its rendezvous store lives on one node, and the job ends with that node.
- Neither torchrun nor DeepSpeed's elastic agent chooses a number of ranks that divides the batch.
- DeepSpeed's runner loses quotes on the way to other nodes, kills ranks 30 seconds into a save, and stops
  them by process name.
"""
