"""Plain data: what a recording holds, and the format in which a report is saved."""
