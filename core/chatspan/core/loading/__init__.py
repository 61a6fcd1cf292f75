"""From the settings to running parts: reading the file, building a `Setup`, and swapping it at a reload."""
