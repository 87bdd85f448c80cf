"""An HTTP server on loopback that mocks a schema registry, a token endpoint or a webhook receiver."""

import contextlib
import json
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SCHEMA_NOT_FOUND = 404, {"error_code": 40403, "message": "Schema not found"}


@contextlib.contextmanager
def run_mock_server(respond, certificate_path=None):
    """Yield the base URL. `respond(request)` returns a status and a body, which is bytes or a JSON value."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers["Content-Length"] or 0))
            status, body = respond(self)
            self.send_response(status)
            self.send_header("Content-Type", "text/plain" if isinstance(body, bytes) else "application/json")
            self.end_headers()
            self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if certificate_path:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate_path)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"{'https' if certificate_path else 'http'}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
