"""Bundled providers, tools and plugins. Like anyone's, they use only the SDK and are found by their entry points."""
