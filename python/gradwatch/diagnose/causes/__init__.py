"""A file for each cause: its test, its headline, its fixes and its warnings."""
