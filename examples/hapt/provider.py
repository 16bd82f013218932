"""Serves each recording's gyroscope from a folder that the agent cannot read: python provider.py FOLDER SOCKET"""

import sys
from functools import partial
from pathlib import Path

from fedge.streams import read_blocks, serve

folder, socket = map(Path, sys.argv[1:])
files = folder.glob("*/*/gyro.npy")
serve(socket, {str(file.relative_to(folder).with_suffix("")): partial(read_blocks, file) for file in files})
