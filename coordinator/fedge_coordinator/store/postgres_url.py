"""What a database's URL means. Nothing is left to the home folder, which differs between a shell and the service."""

import ssl
from itertools import zip_longest

import psycopg
from psycopg.conninfo import conninfo_to_dict

from fedge.errors import BadInput
from fedge.link.channel import is_loopback

# libpq's options, for one host.
Server = dict[str, str]

VERIFYING = ("verify-ca", "verify-full")
# libpq takes an empty path to mean its default, such as ~/.pgpass, and passes over a file that cannot exist.
_NO_FILE = "/dev/null/none"
_DEFAULTS = {
    "connect_timeout": "4",
    "application_name": "fedge-coordinator",
    # Kerberos would take the place of TLS, with a shell's ticket.
    "gssencmode": "disable",
    **dict.fromkeys(("passfile", "sslcert", "sslkey", "sslcrl"), _NO_FILE),
}
# A replica would grant the lock too.
_REQUIRED = {"target_session_attrs": "read-write", "client_encoding": "utf8"}
_PLACE = ("host", "hostaddr", "port")


def read_url(url: str, password: str = "") -> tuple[str, list[Server]]:
    """The database's name in messages, and the servers to try, in order."""
    try:
        given = {key: str(value) for key, value in conninfo_to_dict(url).items() if value}
    except (psycopg.Error, ValueError):
        # Its own message may quote the password.
        raise BadInput("the database's URL is not valid; check its options, and percent-encode the password") from None
    if "service" in given:
        raise BadInput("the database's URL names a service, but service files are not read; put its values in the URL")
    if given.get("sslmode") == "verify-ca" and given.get("sslrootcert", "system") == "system":
        raise BadInput("the database's URL has sslmode=verify-ca, which needs sslrootcert=/PATH/TO/ROOT.pem")
    name = f"the database {given.get('dbname', '')} at {given.get('host') or given.get('hostaddr') or 'localhost'}"
    common = _DEFAULTS | ({"password": password} if password else {}) | given | _REQUIRED
    common = {key: value for key, value in common.items() if key not in _PLACE}
    return name, [_secured(common | place) for place in _places(given)]


def _places(given: dict[str, str]) -> list[Server]:
    hosts, addresses, ports = (given[key].split(",") if key in given else [] for key in _PLACE)
    number = max(len(hosts), len(addresses), 1)
    ports = ports * number if len(ports) == 1 else ports
    if any(len(each) not in (0, number) for each in (hosts, addresses, ports)):
        raise BadInput("the database's URL must list as many of hostaddr and of port as it lists hosts")
    places = [
        # With no name, the certificate must hold the address.
        {"host": host or address, "hostaddr": address, "port": port}
        for host, address, port in zip_longest(hosts or [""], addresses, ports, fillvalue="")
    ]
    return [{key: value for key, value in place.items() if value} for place in places]


def _secured(server: Server) -> Server:
    """Its certificate is verified, unless the URL chooses otherwise or the connection stays on this machine."""
    dialled = server.get("hostaddr") or server.get("host", "/")
    is_local = dialled.startswith(("/", "@")) or is_loopback(dialled.lower())
    root = server.get("sslrootcert")
    mode = server.get("sslmode", "prefer" if is_local and root != "system" else "verify-full")
    if mode == "verify-full" and root in (None, "system"):
        # The OpenSSL inside psycopg's wheel does not know where this system keeps its roots.
        root = ssl.get_default_verify_paths().cafile or "system"
    return server | {"sslmode": mode, "sslrootcert": root or _NO_FILE}
