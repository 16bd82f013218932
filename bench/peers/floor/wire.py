"""What both ends of the floor agree on."""

from pathlib import Path

from peers.app import PARAMS

_VALUES = 2**18  # 1 MiB of float32

CHUNKS = [slice(start, start + _VALUES) for start in range(0, PARAMS, _VALUES)]
CA, KEY, CERTIFICATE = (Path(name).read_bytes() for name in ("ca.pem", "tls.key", "tls.pem"))
