"""The join token as text: the coordinator's addresses, its trust roots and a secret."""

import base64
import sys
import zlib
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding
from google.protobuf.message import DecodeError

from fedge.errors import BadInput
from fedge.link.address import split_address
from fedge.link.keys import PEM, load_certificates
from fedge.v1.enrolment_pb2 import Token

PREFIX = "fedge1."
MAX_CHARACTERS = 16384


def encode_token(addresses: list[str], roots: str, secret: bytes) -> str:
    encoded_roots = [root.public_bytes(Encoding.DER) for root in load_certificates(roots)]
    body = Token(addresses=addresses, roots=encoded_roots, secret=secret).SerializeToString()
    return PREFIX + base64.urlsafe_b64encode(body + zlib.crc32(body).to_bytes(4)).decode().rstrip("=")


def decode_token(text: str) -> tuple[list[str], str, bytes]:
    """Addresses, PEM roots and secret. Quotes, and line breaks from an e-mail or a terminal, are ignored."""
    text = "".join(text[:MAX_CHARACTERS].split()).strip("'\"")
    if not text.startswith(PREFIX):
        raise BadInput(f"that is not a join token: one starts with {PREFIX!r} and comes from `fedge token create`")
    try:
        raw = base64.urlsafe_b64decode(text.removeprefix(PREFIX) + "==")
        token = Token.FromString(raw[:-4])
        if raw[-4:] == zlib.crc32(raw[:-4]).to_bytes(4) and token.addresses and token.roots:
            for address in token.addresses:
                split_address(address)
            roots = b"".join(x509.load_der_x509_certificate(root).public_bytes(PEM) for root in token.roots)
            return list(token.addresses), roots.decode(), token.secret
    except (ValueError, DecodeError, x509.InvalidVersion):
        pass
    raise BadInput("the token is damaged or cut short; copy all of it again")


def read_token(argument: str) -> str:
    """The token itself, the file that holds it (also as @FILE), or - for standard input."""
    if argument == "-":
        return sys.stdin.read(MAX_CHARACTERS)
    path = Path(argument.removeprefix("@"))
    if PREFIX not in argument and len(argument) < 255 and path.exists():
        return path.read_text(encoding="utf-8-sig", errors="replace")
    return argument
