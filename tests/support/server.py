"""A file server on loopback that can misbehave as real ones do. Its folder listings serve pip as an index."""

import base64
import hashlib
import ssl
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class _Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, Path(self.translate_path(self.path))
        server.requests.append((self.path, self.headers.get("Range")))
        if server.status:
            return self.send_error(server.status)
        if (
            server.login
            and self.headers["Authorization"] != f"Basic {base64.b64encode(server.login.encode()).decode()}"
        ):
            return self.send_error(401)
        if not path.is_file():
            return super().do_GET()
        data = path.read_bytes()
        tag = f'"{hashlib.sha256(data).hexdigest()}"'
        resumes = server.honours_ranges and "Range" in self.headers and self.headers.get("If-Range", tag) == tag
        start = int(self.headers["Range"].removeprefix("bytes=").partition("-")[0]) if resumes else 0
        self.send_response(206 if resumes else 200)
        if resumes:
            self.send_header("Content-Range", f"bytes {start}-{len(data) - 1}/{len(data)}")
        self.send_header("Content-Length", str(len(data) - start))
        self.send_header("ETag", tag)
        self.end_headers()
        is_cut = bool(server.cut_after)
        self.wfile.write(data[start:][: server.cut_after.pop(0) if is_cut else None])
        # The read ends when the client gives up.
        return self.rfile.read(1) if is_cut and server.stalls else None

    def log_message(self, *_):
        pass


@contextmanager
def serving(folder, certificate=None):
    """`cut_after` holds, for each coming answer, the number of bytes after which the connection drops or `stalls`.

    With `certificate`, a file that holds its key too, it speaks HTTPS.
    """
    folder.mkdir(exist_ok=True)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Handler, directory=folder)) as server:
        if certificate:
            (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        server.folder, server.url = folder, f"{'https' if certificate else 'http'}://127.0.0.1:{server.server_port}"
        server.requests, server.cut_after, server.honours_ranges = [], [], True
        server.stalls, server.status, server.login = False, None, None
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.05}).start()
        try:
            yield server
        finally:
            server.shutdown()
