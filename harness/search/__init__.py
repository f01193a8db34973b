"""The research loop, and the method that chooses its work."""
