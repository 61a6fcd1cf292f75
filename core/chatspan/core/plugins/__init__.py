"""Loading plugins, and running their handlers."""
