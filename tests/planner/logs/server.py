"""gpuplan as real runners reach it. Requests are answered on the test's thread, which has the database."""

import select
from http.server import BaseHTTPRequestHandler, HTTPServer

from django.test import Client


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        headers = {"Authorization": self.headers["Authorization"]}
        self.relay(Client().post(self.path, body, "application/json", headers=headers))

    def do_GET(self):
        self.relay(self.server.browser.get(self.path))

    def relay(self, answer):
        self.send_response(answer.status_code)
        for name, value in answer.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(answer.getvalue())

    def log_message(self, *args):
        pass


class Server(HTTPServer):
    """`browser` is the signed-in client that gets the pages."""

    def __init__(self, browser=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.browser = browser
        self.url = f"http://127.0.0.1:{self.server_port}"

    def answer_waiting(self):
        while select.select([self], [], [], 0.05)[0]:
            self.handle_request()


class Follower:
    """Reads a job's log as the terminal does."""

    def __init__(self, company, job):
        self.api, self.path = company.api(company.lead), f"/api/v1/jobs/{job.pk}/log/"
        self.text, self.last = "", {"offset": 0}

    def read(self):
        self.last = self.api.get(self.path, {"offset": self.last["offset"]}).json()
        self.text += self.last["text"]
        return self.last
