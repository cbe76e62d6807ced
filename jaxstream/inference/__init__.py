"""Watching streams: one batched engine, and the sessions, plots and reels on top of it."""
