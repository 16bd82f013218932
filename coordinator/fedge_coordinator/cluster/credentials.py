"""cluster.toml: where the shared state is, the passwords to it, and the key that neither service ever sees."""

import importlib.util
import os
import re
import secrets
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import parse_qsl, unquote

import tomli_w
from pydantic import AfterValidator, Field

from fedge.blob import Blob
from fedge.errors import BadInput, FedgeError
from fedge.files import write_durably
from fedge.settings import schema

if TYPE_CHECKING:
    from fedge_coordinator.store.bucket_blobs import BucketBlobs

FILE_NAME = "cluster.toml"

# No error here may quote a URL: a password may be anywhere in one that is malformed.
_DATABASE = re.compile(r"postgres(?:ql)?://(?:[^@/:\s]*(?::(?P<password>[^@/\s]*))?@)?[^@\s]*")
_BLOBS = re.compile(
    r"s3://(?:(?P<id>[^:@\s]+):(?P<secret>[^@\s]+)@)?(?P<bucket>[a-z0-9][a-z0-9.-]{1,62})"
    r"(?P<prefix>(?:/[\w-][\w.-]*)*)/?(?:\?(?P<query>[^@\s]*))?",
    re.ASCII,
)
# The options of --blobs, and the variables that fill them in when cluster.toml is written.
_OPTIONS = {
    "endpoint": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"),
    "region": ("AWS_REGION", "AWS_DEFAULT_REGION"),
    "proxy": (),
}
_CLIENTS_VARIABLES = re.compile(r"AWS_.*|PG[A-Z_]+|(?i:(https?|all|no)_proxy)")


def _check_database(url: str) -> str:
    if not _DATABASE.fullmatch(url):
        raise ValueError("give postgresql://USER@HOST:PORT/NAME, and percent-encode any @, / or space in a password")
    return url


def _check_blobs(url: str) -> str:
    if not ((parts := _BLOBS.fullmatch(url)) and not parts["id"] and not parts["query"]):
        raise ValueError("give s3://BUCKET/PREFIX, with a bucket's name in lower case")
    return url


def _check_endpoint(url: str) -> str:
    if url and not re.fullmatch(r"https?://([\w.-]+|\[[0-9a-f:]+\])(:\d{1,5})?/?", url, re.ASCII):
        raise ValueError("give https://HOST:PORT, or http://HOST:PORT")
    return url


def _check_proxy(url: str) -> str:
    if url and not re.fullmatch(r"http://([^@/\s]+@)?([\w.-]+|\[[0-9a-f:]+\])(:\d{1,5})?/?", url, re.ASCII):
        raise ValueError("give http://HOST:PORT, or http://USER:PASSWORD@HOST:PORT")
    return url


def _check_key(key: str) -> str:
    if not re.fullmatch("[0-9a-f]{64}", key):
        raise ValueError("it is damaged; copy this file again from another coordinator")
    return key


def _check_secret(secret: str) -> str:
    if not re.fullmatch("[!-~]+", secret):
        raise ValueError("it is empty, or holds a space or a character that is not ASCII")
    return secret


class Cluster(schema.Settings):
    database: Annotated[str, AfterValidator(_check_database), Field(repr=False)]
    database_password: str = Field("", repr=False)
    blobs: Annotated[str, AfterValidator(_check_blobs)]
    endpoint: Annotated[str, AfterValidator(_check_endpoint)] = ""
    region: str = Field("us-east-1", pattern=r"^[\w-]+$")
    proxy: Annotated[str, AfterValidator(_check_proxy), Field(repr=False)] = ""
    access_key_id: Annotated[str, AfterValidator(_check_secret), Field(repr=False)]
    secret_access_key: Annotated[str, AfterValidator(_check_secret), Field(repr=False)]
    key: Annotated[str, AfterValidator(_check_key), Field(repr=False)]

    def save(self, state_dir: Path) -> None:
        write_durably(state_dir / FILE_NAME, tomli_w.dumps(self.model_dump(exclude_defaults=True)).encode())

    def connect(self, state_dir: Path) -> "BucketBlobs":
        """A new session. The caller closes its `database`."""
        if not all(map(importlib.util.find_spec, ("psycopg", "obstore"))):
            raise FedgeError(
                "PostgreSQL and S3 need the extra `cluster`. In fedge's source folder, run: "
                f"{sys.executable} -m pip install '.[cluster]'"
            )
        from fedge_coordinator.store.bucket import Bucket
        from fedge_coordinator.store.bucket_blobs import BucketBlobs
        from fedge_coordinator.store.postgres import Postgres

        _forget_clients_variables()
        name, _, prefix = self.blobs.removeprefix("s3://").partition("/")
        # A folder of its own, because the leader deletes whatever it does not know there.
        prefix = f"{prefix}/fedge-{Blob.of(self.key.encode()).digest[:12]}".replace("//", "/").lstrip("/")
        options = {key: getattr(self, key) for key in ("access_key_id", "secret_access_key", "endpoint", "region")}
        bucket = Bucket(name, prefix, {key: value for key, value in options.items() if value}, self.proxy)
        return BucketBlobs(Postgres(self.database, self.database_password), state_dir, bucket)


def load(state_dir: Path) -> Cluster | None:
    """None where the store is the embedded one."""
    return read(state_dir) if (state_dir / FILE_NAME).exists() else None


def read(state_dir: Path) -> Cluster:
    return schema.load(Cluster, state_dir / FILE_NAME)


def from_options(state_dir: Path, database: str | None, blobs: str | None, copied: str | None) -> Cluster | None:
    """What --database, --blobs and --cluster ask for."""
    if copied and (database or blobs):
        raise BadInput("--cluster already says where the database and the blobs are; leave out --database and --blobs")
    if copied:
        data = sys.stdin.buffer.read(schema.MAX_TOML_BYTES + 1) if copied == "-" else Path(copied).read_bytes()
        return schema.validate(Cluster, schema.parse_toml(data, "--cluster"), "--cluster")
    if not (database or blobs):
        return None
    if not (database and blobs):
        raise BadInput("give both --database and --blobs: another machine needs both to take over")
    key = present.key if (present := load(state_dir)) else secrets.token_hex(32)
    values = {"database": _url(database, "--database"), "database_password": os.environ.get("PGPASSWORD", "")}
    cluster = schema.validate(Cluster, values | _bucket(_url(blobs, "--blobs")) | {"key": key}, "the options")
    if re.search(r"://[^/@]*:[^@]*@|password=", f"{database} {blobs}"):
        advice = "other users can see a password on a command line; give the name of a file that holds the URL instead"
        print(f"warning: {advice}", file=sys.stderr)
    return cluster


def _forget_clients_variables() -> None:
    """Neither libpq nor the S3 client can be told to ignore them. They go for good, since threads share them."""
    for name in filter(_CLIENTS_VARIABLES.fullmatch, list(os.environ)):
        os.environ.pop(name, None)


def _url(argument: str, option: str) -> str:
    if "://" in argument:
        return argument.strip()
    if not os.path.isfile(argument):  # noqa: PTH113 - unlike Path's, it never raises, and so never quotes a password.
        raise BadInput(f"{option} takes a URL, or the name of a file that holds one")
    with Path(argument).open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(4096).strip()


def _bucket(url: str) -> dict[str, str]:
    if not (parts := _BLOBS.fullmatch(url)):
        raise BadInput("--blobs takes s3://BUCKET/PREFIX, with ?endpoint=https://HOST:PORT for a server other than AWS")
    given = dict(parse_qsl(parts["query"] or "", keep_blank_values=True))
    if given.keys() - _OPTIONS.keys():
        raise BadInput(f"the options of --blobs are {', '.join(_OPTIONS)}")
    values = {key: os.environ[name] for key, names in _OPTIONS.items() for name in names[::-1] if os.environ.get(name)}
    values |= given | {"blobs": f"s3://{parts['bucket']}{parts['prefix']}"}
    if parts["id"]:
        return values | {"access_key_id": unquote(parts["id"]), "secret_access_key": unquote(parts["secret"])}
    keys = {key: os.environ.get(f"AWS_{key.upper()}", "") for key in ("access_key_id", "secret_access_key")}
    if not all(keys.values()) or os.environ.get("AWS_SESSION_TOKEN"):
        raise BadInput(
            "the bucket needs an access key that does not expire: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
            "or give --blobs a file that holds s3://KEY:SECRET@BUCKET/PREFIX"
        )
    return values | keys
