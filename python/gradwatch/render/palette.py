"""The colours of the three places, which are the viewer's too."""

BLUE = "#1565c0"
RED = "#c62828"
PURPLE = "#6a3fb5"
GREEN = "#2e7d32"
AMBER = "#b26a00"
GREY = "#66707c"

BLUE_TINT = "#e8f1fc"
RED_TINT = "#fdecec"

PLACE_COLOURS = {"saved": BLUE, "write": RED, "backward": PURPLE}
