"""`kvrelay bench`: a load generator for any OpenAI-compatible endpoint."""
