"""Resetting, erasing and linking sessions. Each change is a task that runs in the turn of the session it changes."""
