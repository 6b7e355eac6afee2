"""`fucina serve`: OpenAI's and Anthropic's APIs over the runtime."""
