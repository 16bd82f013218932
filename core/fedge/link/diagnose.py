"""Why a connection failed. gRPC reports every TLS fault as "Socket closed", so this looks for itself."""

import base64
import http.client
import socket
import ssl
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.parse import unquote, urlsplit

from fedge.link.address import split_address
from fedge.link.channel import proxy_for
from fedge.link.obstacles import OF_THE_NETWORK, Obstacle, Unreachable
from fedge.text import listing, timestamp

_TIMEOUT_SECONDS = 5
_HUNG_UP = "it hangs up at once, as a load balancer does that has nowhere to send a connection"
# OpenSSL's verification results.
_NOT_YET_VALID, _EXPIRED, _WRONG_HOST, _WRONG_ADDRESS = 9, 10, 62, 64


def diagnose(address: str, roots: str, proxy: str | None = None) -> Unreachable | None:
    """What stops a TLS handshake with `address`, and the fix; None if nothing does."""
    proxy = proxy or proxy_for(address)
    try:
        try:
            _handshake(address, proxy, roots)
        except ssl.SSLCertVerificationError as error:
            obstacle = Obstacle.CLOCK if error.verify_code in (_NOT_YET_VALID, _EXPIRED) else Obstacle.TLS
            return Unreachable(obstacle, _explain(error.verify_code, address, _handshake(address, proxy, None)))
    except socket.gaierror:
        name = urlsplit(proxy).hostname if proxy else address
        return Unreachable(Obstacle.NO_SUCH_HOST, f"cannot look up {name}; check the name and this machine's DNS")
    except ConnectionRefusedError:
        listener = f"the proxy {urlsplit(proxy).hostname}" if proxy else f"the coordinator at {address}"
        return Unreachable(Obstacle.CONNECTION_REFUSED, f"cannot reach {listener}: connection refused. Is it running?")
    except (ssl.SSLEOFError, ConnectionResetError):
        words = f"cannot reach the coordinator at {address}: {_HUNG_UP}. Is a coordinator running behind it?"
        return Unreachable(Obstacle.HUNG_UP, words)
    except (OSError, http.client.HTTPException) as error:
        route = f" through the proxy {urlsplit(proxy).hostname}" if proxy else ""
        words = f"cannot reach the coordinator at {address}{route}: {error}. Check the network and any firewall"
        return Unreachable(Obstacle.NO_ROUTE, words)
    return None


def diagnose_all(addresses: Sequence[str], roots: str, proxy: str | None = None) -> Unreachable | None:
    """None if any of them is well. Standbys refuse connections, so a fault of TLS says more than a refusal."""
    with ThreadPoolExecutor(len(addresses)) as pool:
        problems = list(pool.map(lambda address: diagnose(address, roots, proxy), addresses))
    if None in problems:
        return None
    worst = min(filter(None, problems), key=lambda problem: problem.code in OF_THE_NETWORK)
    if worst.code in OF_THE_NETWORK and len(addresses) > 1:
        sentence = str(worst) if str(worst).endswith("?") else f"{worst}."
        advice = "If they are running, none can lead, and `systemctl status fedge-coordinator` there says why"
        return Unreachable(worst.code, f"{sentence} There is no answer at {listing(addresses[1:])} either. {advice}")
    return worst


def _explain(code: int, address: str, encoded_certificate: bytes) -> str:
    from cryptography import x509

    certificate = x509.load_der_x509_certificate(encoded_certificate)
    host, _ = split_address(address)
    if code in (_NOT_YET_VALID, _EXPIRED):
        start, end = certificate.not_valid_before_utc.timestamp(), certificate.not_valid_after_utc.timestamp()
        return (
            f"clock fault: this machine says {timestamp(time.time())}, but the coordinator's certificate is for "
            f"{timestamp(start)} to {timestamp(end)}. Synchronise the clock (timedatectl set-ntp true)"
        )
    if code in (_WRONG_HOST, _WRONG_ADDRESS):
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        return (
            f"the coordinator's certificate names {', '.join(str(name.value) for name in names)}, not {host}. "
            f"Dial one of those, or run `fedge-coordinator add-host {host}` on the coordinator"
        )
    return (
        f"the server at {address} is not signed by this fleet's certificate authority. Check the address and any "
        "proxy that opens TLS; if the coordinator was set up anew, enrol again with a new token"
    )


def _handshake(address: str, proxy: str | None, roots: str | None) -> bytes:
    """The server's certificate; unverified if `roots` is None. Nothing is sent over the connection."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["h2"])
    if roots is None:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    else:
        context.load_verify_locations(cadata=roots)
    via = urlsplit(proxy or "//" + address)
    host, port = via.hostname or "", via.port or 80
    with closing(http.client.HTTPSConnection(host, port, timeout=_TIMEOUT_SECONDS, context=context)) as connection:
        if proxy:
            login = base64.b64encode(unquote(f"{via.username}:{via.password}").encode()).decode()
            headers = {"Proxy-Authorization": f"Basic {login}"} if via.username else {}
            connection.set_tunnel(*split_address(address), headers)
        connection.connect()
        return connection.sock.getpeercert(binary_form=True) or b""
