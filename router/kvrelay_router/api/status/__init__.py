"""What the status page and `kvrelay status` show."""
