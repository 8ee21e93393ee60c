"""What lets routers change a running worker's role: its measured load, and whose word it takes."""
