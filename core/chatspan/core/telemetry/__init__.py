"""What the gateway tells of itself: traces, logs, metrics and spans, with no secret in them."""
