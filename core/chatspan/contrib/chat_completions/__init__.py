"""The provider for OpenAI's chat completions API, and the many servers that speak it."""
