"""The certificates that a download trusts and the logins that it sends, taken from where pip takes them."""

import ast
import base64
import netrc
import os
import re
import ssl
import sys
from pathlib import Path

import certifi
import httpx
import truststore

from torchsmith.system.errors import TorchsmithError
from torchsmith.system.files import typed_path
from torchsmith.system.process import capture

_CERTIFICATE_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")


def tls_context() -> ssl.SSLContext:
    """Trusts the system's store, certifi's roots, and the files that pip's settings and the usual variables name."""
    context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(certifi.where())
    named = {name: os.environ[name] for name in _CERTIFICATE_VARIABLES if os.environ.get(name)}
    for origin, text in (named | _certificates_of_pip()).items():
        path = typed_path(text)
        try:
            context.load_verify_locations(*((None, path) if path.is_dir() else (path,)))
        except OSError:
            raise TorchsmithError(
                f"{origin} names {path}, from which no certificate can be read", "Name a file in the PEM format there."
            ) from None
    return context


def _certificates_of_pip() -> dict[str, str]:
    """The one setting that `pip download` would use. Only pip knows which of its files count."""
    listing = capture([sys.executable, "-P", "-m", "pip", "config", "list"], {"PIP_QUIET": "0", "PYTHONUTF8": "1"}).text
    settings = dict(re.findall(r"^(\S+)\.cert=(.*?)\r?$", listing, re.MULTILINE))
    for section, origin in {":env:": "PIP_CERT", "download": "pip's cert", "global": "pip's cert"}.items():
        if path := ast.literal_eval(settings.get(section, "''")):
            return {origin: path}
    return {}


def add_netrc_login(request: httpx.Request) -> None:
    """For each request, so that a redirect gets the login of its own host. One in the address comes first."""
    named = os.environ.get("NETRC")
    files = [typed_path(named)] if named else [Path.home() / name for name in (".netrc", "_netrc")]
    file = next(filter(os.path.isfile, files), None)
    if file is None or "Authorization" in request.headers:
        return
    try:
        entry = netrc.netrc(file).authenticators(request.url.host)
    except (netrc.NetrcParseError, OSError, UnicodeError):
        # As in pip. The parser's message could quote a password, and most downloads need none.
        return
    if entry:
        login, account, password = entry
        request.headers["Authorization"] = (
            f"Basic {base64.b64encode(f'{login or account}:{password}'.encode()).decode()}"
        )
