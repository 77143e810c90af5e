"""What a rank runs in place of its script, when a watched program starts it as a command."""

import pickle
import sys
from pathlib import Path

from gradwatch.hosts.cli.run import run_as_worker

if __name__ == "__main__":
    sys.exit(run_as_worker(pickle.loads(Path(sys.argv[1]).read_bytes())))
