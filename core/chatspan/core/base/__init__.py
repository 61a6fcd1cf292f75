"""What every layer uses: outcomes, deadlines, tasks, the clock, redaction and traces. It imports only the SDK."""
