"""The graph, the version history and the replay of a report."""
