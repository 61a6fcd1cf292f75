"""The agent's run: prompt, models, tools, approvals and history."""
