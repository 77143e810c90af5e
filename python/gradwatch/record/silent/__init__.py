"""Tools that tell whether values changed, on which line, and whether that matters."""
