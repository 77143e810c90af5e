"""The log: one cheap entry for each call, with its stack and its storages."""
