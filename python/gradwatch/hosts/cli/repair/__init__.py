"""`gradwatch --fix`: try the report's edits by running the program, and write those that hold."""
