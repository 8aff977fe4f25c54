"""Other libraries' names for what octad does."""
