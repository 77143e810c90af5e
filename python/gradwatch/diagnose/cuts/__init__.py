"""From a graph that reaches across its gaps to the cut that is to blame."""
