"""`tfmel pack`, from a clone. Writes to tfrecords/data by default."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from tfmel.cli import main

if __name__ == "__main__":
    main(["pack", *sys.argv[1:]])
