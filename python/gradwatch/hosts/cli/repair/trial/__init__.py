"""One run of the program, in a process of its own. Only this folder imports torch."""
