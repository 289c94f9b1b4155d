"""`tfmel train` on the GPUs; falls back to the CPU, with a message, if there is none."""

import sys

from tfmel.cli import main

if __name__ == "__main__":
    main(["train", "--device", "gpu-or-cpu", *sys.argv[1:]])
