"""Codex and Claude Code as proposers. Their own tools are off, and ours reach them over MCP."""
