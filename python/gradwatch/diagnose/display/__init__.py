"""How a report is shown, decided once for the text, the static page, Graphviz and the viewer.

All of it follows from the rest of the report. The Python renderers call these modules, and so draw
the reports of any release. The viewer reads the answers from fields of the report.
"""
