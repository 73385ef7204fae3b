"""Downloads that stream to disk and go on where they stopped."""

from pathlib import Path
from typing import TYPE_CHECKING

from torchsmith.system.errors import NotOfferedError, TorchsmithError, UnreachableError, UntrustedError
from torchsmith.system.report import Advance, Reporter
from torchsmith.system.text import without_secrets

if TYPE_CHECKING:
    import httpx

MAX_DOWNLOAD_BYTES = 16 << 30
STALL_SECONDS = 30
ATTEMPTS_WITHOUT_PROGRESS = 3


def download(url: str, destination: Path, reporter: Reporter) -> None:
    """`destination` appears only when it is whole. What an interrupted call got is kept for the next."""
    import httpx

    from torchsmith.system.credentials import add_netrc_login, tls_context

    partial = destination.with_name(f"{destination.name}.part")
    partial.parent.mkdir(parents=True, exist_ok=True)
    partial.touch()
    most, failures = partial.stat().st_size, 0
    try:
        client = httpx.Client(
            follow_redirects=True,
            timeout=STALL_SECONDS,
            verify=tls_context(),
            event_hooks={"request": [add_netrc_login]},
        )
    except (ValueError, httpx.InvalidURL) as error:
        raise TorchsmithError(without_secrets(str(error)), "Check HTTPS_PROXY and ALL_PROXY.") from None
    with client, reporter.step(f"Downloading {destination.name}") as advance:
        while True:
            try:
                if _fetch_rest(client, url, partial, advance):
                    break
            except httpx.InvalidURL:
                # Its own text would quote a part of the password.
                cause = without_secrets(f"could not download {url}, which is no valid address")
                raise UnreachableError(cause, "In a password, write / ? # and @ as %2F %3F %23 and %40.") from None
            except httpx.RequestError as error:
                if reason := _certificate_failure(error):
                    cause = f"could not download {url}, since the server's certificate is not trusted ({reason})"
                    raise UntrustedError(without_secrets(cause)) from None
                size = partial.stat().st_size
                most, failures = max(most, size), 0 if size > most else failures + 1
                if failures == ATTEMPTS_WITHOUT_PROGRESS:
                    raise UnreachableError(
                        without_secrets(f"could not download {url} ({str(error) or 'no answer'})"),
                        "Check the network and run the command again; the download goes on where it stopped.",
                    ) from None
    partial.replace(destination)
    _validator_file(partial).unlink(missing_ok=True)


def _certificate_failure(error: BaseException | None) -> str | None:
    import ssl

    while error and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return getattr(error, "verify_message", str(error)) if error else None


def _validator_file(partial: Path) -> Path:
    return partial.with_name(f"{partial.name}.validator")


def _fetch_rest(client: "httpx.Client", url: str, partial: Path, advance: Advance) -> bool:
    """False if the bytes at hand turned out to be useless, and were dropped."""
    done = partial.stat().st_size
    headers = {"Accept-Encoding": "identity"}
    if done:
        headers["Range"] = f"bytes={done}-"
        # Nightly archives change under one name. With If-Range the server then sends the new file whole.
        if _validator_file(partial).is_file() and (validator := _validator_file(partial).read_text()):
            headers["If-Range"] = validator
    with client.stream("GET", url, headers=headers) as response:
        resumed = response.status_code == 206 and response.headers.get("Content-Range", "").startswith(f"bytes {done}-")
        if done and response.status_code in (206, 416) and not resumed:
            partial.write_bytes(b"")
            return False
        if not resumed:
            _check_status(response.status_code, url)
            done = 0
        length = response.headers.get("Content-Length", "")
        total = done + int(length) if length.isdigit() else None
        _check_size(total or 0, url)
        _validator_file(partial).write_text(response.headers.get("ETag") or response.headers.get("Last-Modified", ""))
        with partial.open("ab" if resumed else "wb") as stream:
            for chunk in response.iter_bytes():
                done += stream.write(chunk)
                _check_size(done, url)
                advance(done, total)
    return True


def _check_status(status: int, url: str) -> None:
    if status == 200:
        return
    cause = without_secrets(f"the server answered {status} for {url}")
    # PyTorch's server says 403 for a file that does not exist.
    if status in (403, 404, 410):
        raise NotOfferedError(cause, "Check the address.")
    if status == 401:
        raise UnreachableError(cause, "Check the login and the password for that host in ~/.netrc.")
    raise UnreachableError(cause, "Check the address and its credentials, or try again later.")


def _check_size(size: int, url: str) -> None:
    if size > MAX_DOWNLOAD_BYTES:
        raise TorchsmithError(
            without_secrets(f"{url} is larger than {MAX_DOWNLOAD_BYTES >> 30} GB, more than any libtorch archive"),
            "Check the address.",
        )
