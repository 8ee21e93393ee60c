"""OpenAI's Responses API. A request becomes a chat, and its reply a list of items."""
