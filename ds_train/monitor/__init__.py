"""What a run shows of itself: the console, train.log, metrics.jsonl and previews."""
