"""Running shell commands for the agent."""
