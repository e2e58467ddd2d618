#!/usr/bin/env python
"""Write the bundled Fashion-MNIST sample: each class's first 600 training and 200 test images."""

import argparse
import gzip
import struct
from pathlib import Path

import numpy as np

from toolkit.data.images.datasets.standard import FASHION_MNIST, SAMPLE_FOLDER, idx_files

TRAIN_PER_CLASS, TEST_PER_CLASS = 600, 200


def write_idx(path: Path, array: np.ndarray) -> None:
    header = struct.pack(f">3sB{array.ndim}I", b"\0\0\x08", array.ndim, *array.shape)
    path.write_bytes(gzip.compress(header + array.astype(np.uint8).tobytes(), mtime=0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="the folder with Fashion-MNIST's four files")
    parser.add_argument("--output", type=Path, default=SAMPLE_FOLDER)
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    for train, count in (True, TRAIN_PER_CLASS), (False, TEST_PER_CLASS):
        whole = FASHION_MNIST.read(args.source, train)
        images, labels = whole.images[:, 0].numpy(), whole.targets.numpy()
        firsts = [np.flatnonzero(labels == label)[:count] for label in np.unique(labels)]
        chosen = np.sort(np.concatenate(firsts))
        for path, array in zip(idx_files(args.output, train), (images, labels), strict=True):
            write_idx(path.with_suffix(".gz"), array[chosen])


if __name__ == "__main__":
    main()
