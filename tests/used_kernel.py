"""A kernel takes seconds to import torch, so tests use one again."""

# Leaves a used kernel as a new one is, but for the libraries that it has imported.
FORGET = """\
import sys
get_ipython().extension_manager.unload_extension("gradwatch")
for name in [name for name in sys.modules if name.partition(".")[0] == "gradwatch"]:
    del sys.modules[name]
getattr(get_ipython().compile, "_filename_map", {}).clear()
get_ipython().reset(new_session=True)"""
