"""Following values past the calls that cut the graph, to tell where a gradient was lost."""
