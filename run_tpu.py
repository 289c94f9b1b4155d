"""`tfmel train` on the TPU, with the config `tpu` unless another is named; an error if there is no TPU."""

import sys

from tfmel.cli import main

if __name__ == "__main__":
    main(["train", "--device", "tpu", "--config", "tpu", *sys.argv[1:]])
