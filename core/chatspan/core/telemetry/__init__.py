"""What the gateway tells of itself: logs, metrics and spans, and who blocks its event loop."""
