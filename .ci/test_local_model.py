"""Tests for local_model.py. Those that run the script start the real Ollama server."""

import contextlib
import hashlib
import http.server
import io
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import unittest
import urllib.parse
from pathlib import Path
from unittest import mock

import local_model

CONTENT = b"weights" * 1000
PRINT_URL = "import os, time; print(os.environ['OPENAI_BASE_URL'], flush=True)"


class DownloadHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Length", str(len(CONTENT)))
        self.end_headers()
        self.wfile.write(CONTENT[:100] if self.path == "/truncated" else CONTENT)

    def log_message(self, *args):
        pass


class CacheTest(unittest.TestCase):
    def setUp(self):
        self.cache = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.stderr = self.enterContext(contextlib.redirect_stderr(io.StringIO()))

    def test_only_complete_download_is_kept(self):
        self.enterContext(mock.patch.dict(os.environ, no_proxy="*"))
        server = self.enterContext(http.server.HTTPServer(("127.0.0.1", 0), DownloadHandler))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self.addCleanup(server.shutdown)
        origin = f"http://127.0.0.1:{server.server_port}"
        path = self.cache / "model"
        checksum = hashlib.sha256(CONTENT).hexdigest()
        with self.assertRaisesRegex(local_model.SetupError, "incomplete"):
            local_model.download_file(f"{origin}/truncated", path, checksum)
        self.assertFalse(path.exists())
        local_model.download_file(f"{origin}/complete", path, checksum)
        self.assertEqual(path.read_bytes(), CONTENT)
        self.assertIn("(7,000 bytes): 100%", self.stderr.getvalue())

    def test_missing_installer_is_explained(self):
        with mock.patch.dict(os.environ, PATH=str(self.cache)):
            with self.assertRaisesRegex(local_model.SetupError, "ollama.com.*micromamba"):
                local_model.find_program("ollama", "ollama", self.cache)


class ScriptTest(unittest.TestCase):
    def start_script(self, *command):
        previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # The child inherits SIG_IGN.
        self.addCleanup(signal.signal, signal.SIGINT, previous_handler)
        process = subprocess.Popen(
            [sys.executable, local_model.__file__, *command],
            env=os.environ | {"OPENAI_API_KEY": "sk-secret"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        self.enterContext(process)
        self.addCleanup(process.terminate)
        return process

    def assert_server_stopped(self, url):
        port = urllib.parse.urlsplit(url).port
        self.assertRaises(ConnectionRefusedError, socket.create_connection, ("127.0.0.1", port))

    def test_command_gets_variables_and_sets_exit_status(self):
        code = f"{PRINT_URL}; print(os.environ['OPENAI_MODEL'], os.getenv('OPENAI_API_KEY')); raise SystemExit(7)"
        process = self.start_script(sys.executable, "-c", code)
        url, model, api_key = process.stdout.read().split()
        self.assertEqual(process.wait(), 7)
        self.assertEqual(model, local_model.MODEL_NAME)
        self.assertEqual(api_key, "None")
        self.assert_server_stopped(url)

    def test_signal_stops_command_and_server(self):
        # Python's own handler can miss a SIGINT that arrives just before sleep(), so the command restores the default.
        code = f"import signal; signal.signal(signal.SIGINT, signal.SIG_DFL); {PRINT_URL}; time.sleep(60)"
        for number in (signal.SIGINT, signal.SIGTERM):
            with self.subTest(number):
                process = self.start_script(sys.executable, "-c", code)
                url = process.stdout.readline().strip()
                process.send_signal(number)
                self.assertEqual(process.wait(20), 128 + number)
                self.assert_server_stopped(url)

    def test_server_without_command_runs_until_interrupted(self):
        process = self.start_script()
        url = process.stdout.readline().strip().removeprefix("export OPENAI_BASE_URL=")
        self.assertEqual(process.stdout.readline(), f"export OPENAI_MODEL={local_model.MODEL_NAME}\n")
        socket.create_connection(("127.0.0.1", urllib.parse.urlsplit(url).port)).close()
        process.send_signal(signal.SIGINT)
        self.assertEqual(process.wait(20), 0)
        self.assert_server_stopped(url)
