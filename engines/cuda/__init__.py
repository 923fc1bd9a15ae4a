"""The scheduler that every GPU backend runs on, and the devices under it."""
