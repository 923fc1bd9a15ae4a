"""Host execution, shared by the CPU backends. Imports no vendor runtime."""
