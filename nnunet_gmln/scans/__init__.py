"""Finding cases, and reading, checking and drawing volumes, for any organ."""
