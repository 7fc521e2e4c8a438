"""A stand-in for S3, as Ray Serve takes adapters only from an object store. It lists and serves a folder."""

import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit


class Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        if "list-type" not in url.query:
            super().do_GET()
            return
        bucket, (prefix,) = Path(self.directory + url.path), parse_qs(url.query)["prefix"]
        keys = [file.relative_to(bucket) for file in (bucket / prefix).iterdir()]
        listed = "".join(f"<Contents><Key>{key}</Key></Contents>" for key in keys)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"<ListBucketResult>{listed}</ListBucketResult>".encode())


@contextmanager
def serving(folder):
    """Yields the endpoint's URL. Each folder in `folder` is a bucket."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
