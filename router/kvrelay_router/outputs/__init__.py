"""From text to token ids, and from token ids back to text, reasoning and tool calls."""
