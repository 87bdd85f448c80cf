"""Read-only views of a job: metrics, the overview for `inspect`, the HTML report and backtest statistics."""
