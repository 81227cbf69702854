#!/usr/bin/env python3
"""Measure the CPU time of chatreq against a loopback TLS server. Requires Linux and openssl.

By default, compare it with other clients, which are installed into a temporary environment. Each client runs in its
own process, and the rounds are interleaved. The floor is a bare http.client loop.
"""

import argparse
import compileall
import contextlib
import http.server
import importlib.metadata
import json
import os
import platform
import random
import re
import ssl
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import venv
from collections.abc import Callable
from functools import partial
from pathlib import Path

import bench_workloads as workloads

SCRIPT_PATH = Path(__file__).resolve()
PEERS = ["openai", "lm15", "f3dx", "llm"]

type Timer = Callable[[], float]


class RequestHandler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        model = re.search(rb'"model": ?"(\w+):(\d+)"', self.rfile.read(int(self.headers["Content-Length"])))
        for data in workloads.encode_response(model[1].decode(), int(model[2])):
            self.wfile.write(data)

    def handle(self) -> None:
        with contextlib.suppress(OSError):  # A client may disconnect at [DONE].
            super().handle()


def start_server() -> None:
    """Start the server in a daemon thread, and point the environment of every client at it."""
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=bench -out certificate.pem -keyout key.pem"
    command += " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
    subprocess.run(command.split(), check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("certificate.pem", "key.pem")
    bundle_path = Path("bundle.pem").resolve()  # Loading the system's CA certificates is part of a cold start.
    system_path = Path(ssl.get_default_verify_paths().cafile)
    bundle_path.write_bytes(system_path.read_bytes() + Path("certificate.pem").read_bytes())
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), RequestHandler)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    server.socket.listen(128)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"https://127.0.0.1:{server.server_port}/v1"
    os.environ.update(OPENAI_BASE_URL=url, OPENAI_API_KEY="sk-bench-key", SSL_CERT_FILE=str(bundle_path), no_proxy="*")
    os.environ["LLM_USER_PATH"] = os.getcwd()
    llm_model = {"model_id": "bench", "model_name": "text:200", "api_base": url}
    Path("extra-openai-models.yaml").write_text(json.dumps([llm_model]))


def install_module(directory: str, source: bytes) -> dict[str, str]:
    """Write and compile chatreq.py, as pip does for the peers. Return an environment that imports it."""
    os.mkdir(directory)
    Path(directory, "chatreq.py").write_bytes(source)
    compileall.compile_dir(directory, quiet=1)
    return os.environ | {"PYTHONPATH": os.path.abspath(directory)}


def measure_process(script: str, environment: dict[str, str]) -> float:
    streams = dict.fromkeys(["stdin", "stdout"], subprocess.DEVNULL)
    process = subprocess.Popen([sys.executable, "-c", script], env=environment, **streams)
    _, process.returncode, usage = os.wait4(process.pid, 0)
    assert process.returncode == 0, script
    return usage.ru_utime + usage.ru_stime


def measure_in_worker(worker: subprocess.Popen[str], title: str) -> float:
    print(title, file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def run_worker(client: str) -> None:
    """For each job title on standard input, print the CPU seconds per call."""
    prepared = {}
    for title in map(str.strip, sys.stdin):
        job = workloads.JOBS[title]
        if title not in prepared:
            prepared[title] = workloads.CLIENTS[client](job)
        start_time = time.process_time()
        lengths = {len(prepared[title]()) for _ in range(job.repeat_count)}
        seconds = time.process_time() - start_time
        assert lengths == {job.expected_length}, (client, title, lengths)
        print(seconds / job.repeat_count, flush=True)


def create_timers(client: str, environment: dict[str, str], stack: contextlib.ExitStack) -> dict[str, Timer]:
    """Return a timer for each job that `client` supports, by title."""
    timers = {}
    if client in workloads.CLIENTS:
        command = [sys.executable, SCRIPT_PATH, "--worker", client]
        pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
        worker = stack.enter_context(subprocess.Popen(command, env=environment, text=True, **pipes))
        for title, job in workloads.JOBS.items():
            if not job.repeat_count:
                timers[title] = partial(measure_process, workloads.COLD_SCRIPTS[client], environment)
            elif client in workloads.TYPED_CLIENTS or not job.model.startswith("records"):
                timers[title] = partial(measure_in_worker, worker, title)
    if client in workloads.COMMAND_SCRIPTS:
        timers["The command, 200 chunks"] = partial(measure_process, workloads.COMMAND_SCRIPTS[client], environment)
    return timers


def print_comparison(timers: dict[str, dict[str, Timer]], round_count: int) -> None:
    """Print each column's CPU time over chatreq's, as the median ratio of the rounds."""
    other_columns = list(timers)[1:]
    print("| Job | chatreq (ms) |", " | ".join(other_columns), f"|\n|---|--:|{'--:|' * len(other_columns)}")
    for title in timers["chatreq"]:
        columns = [column for column in timers if title in timers[column]]
        rounds = []
        for seed in range(round_count + 1):
            random.Random(seed).shuffle(columns)
            rounds.append({column: timers[column][title]() for column in columns})
        del rounds[0]  # A warm-up.
        cells = dict.fromkeys(timers, "")
        for column in columns:
            cells[column] = f"{statistics.median(seconds[column] / seconds['chatreq'] for seconds in rounds):.2f}"
        cells["chatreq"] = f"{statistics.median(seconds['chatreq'] for seconds in rounds) * 1000:.3g}"
        print(f"| {title} |", " | ".join(cells.values()), "|", flush=True)
    versions = [f"{name} {importlib.metadata.version(name)}" for name in PEERS if name in timers]
    print(
        "", *versions, f"Python {platform.python_version()}", f"{os.cpu_count()} {platform.machine()} cores", sep="\n"
    )


def read_memory_mib(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def run_scaling_job(title: str, size: int) -> None:
    """Write the job's CPU milliseconds and peak added MiB to result.json."""
    _, prepare_workload = workloads.SCALING_JOBS[title]
    workload = prepare_workload(size)
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    start_memory = read_memory_mib("VmRSS")
    start_time = time.process_time()
    workload()
    milliseconds = (time.process_time() - start_time) * 1000
    Path("result.json").write_text(json.dumps([milliseconds, read_memory_mib("VmHWM") - start_memory]))


def measure_scaling_job(title: str, size: int, environment: dict[str, str]) -> list[float]:
    command = [sys.executable, SCRIPT_PATH, "--scaling-job", title, "--size", str(size)]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads(Path("result.json").read_text())


def print_scaling(environments: dict[str, dict[str, str]]) -> None:
    """Print the best of five runs of each job, at its size and at ten times that, and any revision's ratio at 10x."""
    revisions = list(environments)[1:]
    columns = ["Size", "ms", "MiB", "ms at 10x", "MiB at 10x", *revisions]
    print("| Job |", " | ".join(columns), f"|\n|---|{'--:|' * len(columns)}")
    for title, (size, _) in workloads.SCALING_JOBS.items():
        small_result = min(measure_scaling_job(title, size, environments["chatreq"]) for _ in range(5))
        large_results = {name: [] for name in environments}
        for _ in range(5):
            for name, environment in environments.items():
                large_results[name].append(measure_scaling_job(title, size * 10, environment))
        large_result = min(large_results["chatreq"])
        cells = [f"{figure:.1f}" for figure in [*small_result, *large_result]]
        cells += [f"{min(large_results[name])[0] / large_result[0]:.2f}" for name in revisions]
        print(f"| {title} | {size:,} |", " | ".join(cells), "|", flush=True)


def run_benchmark(args: argparse.Namespace) -> None:
    start_server()
    environment = install_module("current", (SCRIPT_PATH.parent.parent / "chatreq.py").read_bytes())
    environments = {"chatreq": environment}
    if args.against:
        source = subprocess.check_output(["git", "show", f"{args.against}:chatreq.py"], cwd=SCRIPT_PATH.parent)
        environments[args.against] = install_module("revision", source)
    if args.scaling:
        print_scaling(environments)
        return
    with contextlib.ExitStack() as stack:
        peers = [] if args.no_peers else PEERS
        timers = {client: create_timers(client, environment, stack) for client in ["chatreq", *peers, "floor"]}
        if args.against:
            timers[args.against] = create_timers("chatreq", environments[args.against], stack)
        print_comparison(timers, args.rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=31, help="the number of rounds (default: 31)")
    parser.add_argument("--against", metavar="REVISION", help="add a column for chatreq.py at this git revision")
    parser.add_argument("--scaling", action="store_true", help="instead, time each feature at 1x and 10x its size")
    parser.add_argument("--installed", action="store_true", help="use the peers that this Python already has")
    parser.add_argument("--no-peers", action="store_true", help="compare only with the floor, and install nothing")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    parser.add_argument("--scaling-job", help=argparse.SUPPRESS)
    parser.add_argument("--size", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        run_worker(args.worker)
    elif args.scaling_job:
        run_scaling_job(args.scaling_job, args.size)
    else:
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            if args.installed or args.no_peers or args.scaling:
                run_benchmark(args)
            else:
                venv.create("peers", with_pip=True)
                subprocess.run(["peers/bin/pip", "install", "-q", *PEERS], check=True)
                subprocess.run(["peers/bin/python", SCRIPT_PATH, "--installed", *sys.argv[1:]], check=True)


if __name__ == "__main__":
    main()
