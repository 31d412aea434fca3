"""Reports on a run: the console, train.log, metrics.jsonl, previews, dashboards and the HTML report."""
