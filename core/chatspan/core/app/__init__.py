"""The only layer that knows the whole: it loads the settings, builds the parts, and starts, reloads and stops them."""
