"""Models as proposers. `setup` builds them; nothing here imports openai until a call is made."""
