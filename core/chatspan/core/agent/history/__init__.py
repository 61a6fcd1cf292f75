"""What a session remembers, from its start to its end."""
