"""Watching streams. A scheduler feeds one batched engine, and sessions, recordings and the API all go through it."""
