"""Test tools for plugins, adapters and bots."""
