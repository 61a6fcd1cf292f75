"""Tools: what they are, where they come from, and the one way to call them."""
