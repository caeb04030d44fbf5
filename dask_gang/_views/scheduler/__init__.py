"""The history, the reports, the page, the metrics and the events."""
