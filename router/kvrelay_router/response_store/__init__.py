"""Where the Responses API keeps responses: in memory, in SQLite, or in a Redis or Valkey."""
