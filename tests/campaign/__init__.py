"""A seeded campaign of faults against `chatspan run`, judged by what the fake platforms finally show."""
