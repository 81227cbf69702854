#!/usr/bin/env python3
"""Serve a real, tiny chat model on a free loopback port, and run a command that uses it.

The command runs with OPENAI_BASE_URL and OPENAI_MODEL set and without OPENAI_API_KEY, and its exit status is returned.
With no command, the two variables are printed, and the server runs until Ctrl-C.

The server's program comes from PATH, or else from conda-forge. It and the model are kept in $XDG_CACHE_HOME/chatreq
(by default, ~/.cache/chatreq). Your own Ollama server and models are not used or changed.
"""

import argparse
import contextlib
import hashlib
import http.client
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import NamedTuple, NoReturn

MODEL_NAME = "smollm2"
MODEL_REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL_REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
MODEL_CHECKSUMS = {  # SHA-256
    "config.json": "8eb740e8bbe4cff95ea7b4588d17a2432deb16e8075bc5828ff7ba9be94d982a",
    "generation_config.json": "87b916edaaab66b3899b9d0dd0752727dff6666686da0504d89ae0a6e055a013",
    "tokenizer.json": "9ca9acddb6525a194ec8ac7a87f24fbba7232a9a15ffa1af0c1224fcd888e47c",
    "tokenizer_config.json": "4ec77d44f62efeb38d7e044a1db318f6a939438425312dfa333b8382dbad98df",
    "model.safetensors": "5af571cbf074e6d21a03528d2330792e532ca608f24ac70a143f6b369968ab8c",
}
# The model's own chat template has no tools, so each server gets one that has.
TEMPLATE_DIRECTORY = Path(__file__).resolve().with_name("chat_templates")
INSTALL_URLS = {"ollama": "https://ollama.com/download", "llama.cpp": "https://github.com/ggml-org/llama.cpp"}
# These are in seconds.
DOWNLOAD_TIMEOUT = 300
START_TIMEOUT = 120
STOP_TIMEOUT = 10
POLL_INTERVAL = 0.05


class SetupError(Exception):
    """The server or the model could not be prepared."""


def print_status(text: str, end: str = "\n") -> None:
    print(f"local_model: {text}", end=end, file=sys.stderr, flush=True)


# --- Cache


def get_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "chatreq").resolve()


@contextlib.contextmanager
def lock_cache(cache: Path) -> Iterator[None]:
    """Wait until no other run of this script is filling `cache`. Windows has no such lock."""
    cache.mkdir(parents=True, exist_ok=True)
    with open(cache / "lock", "wb") as file:
        if sys.platform != "win32":
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def find_program(program: str, package: str, cache: Path) -> str:
    """Return the path of `program`. If it is not on PATH, install `package` from conda-forge, once."""
    path = shutil.which(program)
    if path:
        return path
    prefix = cache / "programs" / package
    marker = prefix / "installation-complete"
    if not marker.exists():
        install_package(package, prefix)
        marker.touch()
    path = shutil.which(program, path=os.pathsep.join([str(prefix / "bin"), str(prefix / "Library" / "bin")]))
    if path is None:
        raise SetupError(f"{program} is missing from {prefix}; delete that directory, and run this again")
    return path


def install_package(package: str, prefix: Path) -> None:
    installer = shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda")
    if installer is None:
        raise SetupError(
            f"{package} is not on PATH. Install it from {INSTALL_URLS[package]}, or install micromamba, mamba or conda "
            "so that this script can. Then run this again."
        )
    print_status(f"installing {package} from conda-forge into {prefix}")
    shutil.rmtree(prefix, ignore_errors=True)  # An interrupted installation may have left files.
    command = [installer, "create", "--quiet", "--yes", "--prefix", str(prefix)]
    command += ["--override-channels", "--channel", "conda-forge", package]
    environment = os.environ | {"CONDA_OVERRIDE_CUDA": ""}  # The GPU builds are many times larger.
    subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, stdout=sys.stderr, check=True)


def download_model(cache: Path) -> Path:
    """Download the files that `cache` lacks, and return their directory."""
    directory = cache / "source"
    directory.mkdir(exist_ok=True)
    for name, checksum in MODEL_CHECKSUMS.items():
        if not (directory / name).exists():
            url = f"https://huggingface.co/{MODEL_REPOSITORY}/resolve/{MODEL_REVISION}/{name}"
            download_file(url, directory / name, checksum)
    return directory


def download_file(url: str, path: Path, expected_checksum: str) -> None:
    """Create `path` only after all of its content has arrived and has been verified."""
    partial_path = path.with_name(f"{path.name}.partial")
    checksum = hashlib.sha256()
    try:
        with urllib.request.urlopen(url, timeout=DOWNLOAD_TIMEOUT) as response, open(partial_path, "wb") as file:
            for block in read_with_progress(response, path.name):
                file.write(block)
                checksum.update(block)
            file.flush()
            os.fsync(file)
    except (OSError, http.client.HTTPException) as error:
        raise SetupError(f"cannot download {url}: {error}") from None
    if checksum.hexdigest() != expected_checksum:
        raise SetupError(f"the download of {url} is incomplete or corrupted; run this again")
    partial_path.replace(path)


def read_with_progress(response: http.client.HTTPResponse, name: str) -> Iterator[bytes]:
    """Yield the body in blocks. Print its size, and then the percentage so far in steps of ten."""
    size = response.length or 0
    size_text = f"{size / 1e6:.0f} MB" if size >= 1e6 else f"{size:,} bytes"
    print_status(f"downloading {name} of {MODEL_REPOSITORY} ({size_text if size else 'unknown size'}):", end="")
    byte_count = 0
    printed_percentage = 0
    try:
        while block := response.read(1 << 20):
            yield block
            byte_count += len(block)
            percentage = byte_count * 10 // size * 10 if size else 0
            if percentage > printed_percentage:
                print(f" {percentage}%", end="", file=sys.stderr, flush=True)
                printed_percentage = percentage
    finally:
        print(file=sys.stderr)


def convert_model(cache: Path) -> Path:
    """Import the model into the cache's Ollama directory, once. Return its GGUF file, which llama.cpp also loads."""
    template = (TEMPLATE_DIRECTORY / "ollama.tmpl").read_text("utf-8")
    modelfile = f'FROM ./source\nTEMPLATE """{template}"""\nPARAMETER stop <|im_end|>\n'
    imported_path = cache / "Modelfile.imported"
    if not (imported_path.exists() and imported_path.read_text("utf-8") == modelfile):
        program = find_program("ollama", "ollama", cache)
        download_model(cache)
        print_status("converting the model")
        modelfile_path = cache / "Modelfile"
        modelfile_path.write_text(modelfile, "utf-8", newline="\n")
        with serve_ollama(program, cache) as server:
            command = [program, "create", MODEL_NAME, "--file", str(modelfile_path)]
            subprocess.run(command, env=server.environment, stdin=subprocess.DEVNULL, capture_output=True, check=True)
        modelfile_path.replace(imported_path)
    [manifest_path] = (cache / "ollama" / "models").glob(f"manifests/*/*/{MODEL_NAME}/latest")
    layers = json.loads(manifest_path.read_bytes())["layers"]
    digest: str = next(layer["digest"] for layer in layers if layer["mediaType"].endswith(".model"))
    return cache / "ollama" / "models" / "blobs" / digest.replace(":", "-")


# --- Servers


class Server(NamedTuple):
    process: subprocess.Popen[bytes]
    port: int
    environment: dict[str, str]


def serve_ollama(program: str, cache: Path) -> contextlib.AbstractContextManager[Server]:
    port = find_free_port()
    home = cache / "ollama"
    home.mkdir(exist_ok=True)
    environment = copy_environment(excluded_prefixes=("OLLAMA_",)) | {
        "HOME": str(home),
        "USERPROFILE": str(home),
        "OLLAMA_MODELS": str(home / "models"),
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_NO_CLOUD": "1",
    }
    return run_server([program, "serve"], environment, port)


def serve_llama_cpp(program: str, model_path: Path) -> contextlib.AbstractContextManager[Server]:
    port = find_free_port()
    command = [program, "--model", str(model_path), "--alias", MODEL_NAME, "--host", "127.0.0.1", "--port", str(port)]
    command += ["--jinja", "--chat-template-file", str(TEMPLATE_DIRECTORY / "llama.cpp.jinja")]
    return run_server(command, copy_environment(excluded_prefixes=("LLAMA_",)), port)


def copy_environment(excluded_prefixes: tuple[str, ...]) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith(excluded_prefixes)}


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextlib.contextmanager
def run_server(command: list[str], environment: dict[str, str], port: int) -> Iterator[Server]:
    """Start a server, wait until it is ready, and stop it at the end of the block."""
    with tempfile.TemporaryFile() as log:
        # In its own session, the server does not receive the Ctrl-C that interrupts one turn of a chat.
        process = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
        try:
            if not wait_until_ready(process, port):
                log.seek(0)
                last_lines = log.read().decode(errors="replace").splitlines()[-10:]
                raise SetupError("\n".join([f"{command[0]} did not start. Its log ends with:", *last_lines]))
            yield Server(process, port, environment)
        finally:
            stop_process(process)


def wait_until_ready(process: subprocess.Popen[bytes], port: int) -> bool:
    deadline = time.monotonic() + START_TIMEOUT
    while process.poll() is None and time.monotonic() < deadline:
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=5)
        with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
            connection.request("GET", "/v1/models")
            if connection.getresponse().status == 200:
                return True
        time.sleep(POLL_INTERVAL)
    return False


def wait_for_exit(process: subprocess.Popen[bytes]) -> int:
    """Return the exit status. Unlike wait(), polling cannot miss a signal that arrives just before it blocks."""
    while (status := process.poll()) is None:
        time.sleep(POLL_INTERVAL)
    return status


def stop_process(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(STOP_TIMEOUT)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


# --- Command line


def run_command(command: list[str], variables: dict[str, str]) -> int:
    """Run `command` with `variables`, and return its exit status. It decides for itself what Ctrl-C does."""
    environment = copy_environment(excluded_prefixes=("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"))
    # chatreq never sends a loopback request to a proxy, but urllib and curl do.
    excluded_hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    environment["no_proxy"] = "*" if excluded_hosts == "*" else ",".join(filter(None, [excluded_hosts, "127.0.0.1"]))
    # A terminal sends Ctrl-C to the command too. Without one, the command is isolated and each SIGINT is forwarded.
    has_terminal = any(os.isatty(descriptor) for descriptor in range(3))
    process = subprocess.Popen(command, env=environment | variables, start_new_session=not has_terminal)

    def forward_signal(number: int, frame: FrameType | None) -> None:
        if sys.platform != "win32" and not has_terminal and process.returncode is None:
            os.killpg(process.pid, number)

    signal.signal(signal.SIGINT, forward_signal)
    try:
        status = wait_for_exit(process)
    finally:
        stop_process(process)
    return status if status >= 0 else 128 - status  # A shell reports a fatal signal in this way.


def serve_until_interrupted(server: Server, variables: dict[str, str]) -> int:
    try:
        for name, value in variables.items():
            print(f"export {name}={value}", flush=True)
        print_status("serving until Ctrl-C; run the two lines above in another terminal")
        status = wait_for_exit(server.process)
    except KeyboardInterrupt:
        return 0
    raise SetupError(f"the server exited with status {status}")


def serve_model(server_name: str, command: list[str]) -> int:
    cache = get_cache_directory()
    with contextlib.ExitStack() as stack:
        with lock_cache(cache):
            if server_name == "ollama":
                program = find_program("ollama", "ollama", cache)
                convert_model(cache)
                server = stack.enter_context(serve_ollama(program, cache))
            else:
                program = find_program("llama-server", "llama.cpp", cache)
                server = stack.enter_context(serve_llama_cpp(program, convert_model(cache)))
        variables = {"OPENAI_BASE_URL": f"http://127.0.0.1:{server.port}/v1", "OPENAI_MODEL": MODEL_NAME}
        status = run_command(command, variables) if command else serve_until_interrupted(server, variables)
    return status


def exit_on_signal(number: int, frame: FrameType | None) -> NoReturn:
    """Exit by an exception, so that the server is stopped."""
    sys.exit(128 + number)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--server", choices=list(INSTALL_URLS), default="ollama", help="the server (default: ollama)")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the command to run, with its arguments")
    args = parser.parse_args()
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if command and not shutil.which(command[0]):
        print_status(f"{command[0]}: command not found")
        return 127
    signal.signal(signal.SIGTERM, exit_on_signal)
    if sys.platform != "win32":
        signal.signal(signal.SIGHUP, exit_on_signal)
    try:
        return serve_model(args.server, command)
    except (SetupError, OSError) as error:
        print_status(str(error))
        return 1
    except subprocess.CalledProcessError as error:
        print_status(f"{error} {(error.stderr or b'').decode(errors='replace')[-500:]}")
        return 1
    except KeyboardInterrupt:
        print_status("interrupted")
        return 130


if __name__ == "__main__":
    sys.exit(main())
