"""How fast a large bill is imported and matched while gpuplan is in use: `python -m benchmarks.invoices`.

With `--database URL` it runs on that PostgreSQL database, which must be empty.
"""

import argparse
import os
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.imports import seconds, urgent_job
from benchmarks.live import GPUPLAN, Server, serving, wait_for

SIZES = {"small": (1_000, 100_000), "large": (10_000, 1_000_000)}
PAGES = ("/", "/jobs/", "/bills/")
URGENT_EVERY_SECONDS = 20


def signed_in(server: Server) -> urllib.request.OpenerDirector:
    browser = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    browser.addheaders = [("Cookie", in_django(server, "print(session_cookie())").split()[-1])]
    return browser


def in_django(server: Server, call: str) -> str:
    return server.run("shell", "-c", f"from benchmarks.invoice_files import *\n{call}")


def by_command(server: Server, path: Path) -> str:
    """Returns its peak memory."""
    process = subprocess.Popen(
        [*GPUPLAN, "import", "invoice", path], env=server.environment, stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError("The import failed.")
    return f"{usage.ru_maxrss / 1024:.0f} MB"


def by_upload(server: Server, path: Path) -> str:
    """The preview reads the file, and the import takes what was read."""
    route = f"uploads/{server.upload('invoice', path)['id']}/"
    wait_for(lambda: server.api(route)["state"] == "ready", "the preview", 600, every=0.5)
    server.api(f"{route}apply/", {})
    wait_for(lambda: server.api(route)["state"] == "applied", "the import", 600, every=0.5)
    return "–"


def measure(server: Server, label: str, act: Callable[[], str], *, in_use: bool) -> None:
    browser, pages, plans, began = signed_in(server), list[float](), list[float](), time.perf_counter()
    with ThreadPoolExecutor() as threads:
        done = threads.submit(lambda: (act(), time.perf_counter() - began))
        while in_use and not done.done():
            if time.perf_counter() - began > URGENT_EVERY_SECONDS * len(plans) + 2:
                plans.append(seconds(partial(urgent_job, server)))
            pages.append(
                seconds(lambda: browser.open(server.address + PAGES[len(pages) % len(PAGES)]).read())
            )
            time.sleep(1)
        memory, took = done.result()
    invoice = server.api("invoices/?month=2025-01-01&state=current")["results"][0]
    result = server.api(f"invoices/{invoice['id']}/reconciliation/")
    parts = {step["key"]: abs(float(step["amount"])) for step in result["waterfall"]}
    if result["flags"] or parts["never_run"] + parts["unbilled"] > parts["estimate"] / 1000:
        raise RuntimeError(f"The invoice is right, and was not found so: {result}")
    slowest = " | ".join(f"{max(each):.1f} s" if each else "–" for each in (pages, plans))
    print(f"| {invoice['num_lines']:,} lines, {label} | {took:.1f} s | {memory} | {slowest} |", flush=True)
    server.api(f"invoices/{invoice['id']}/withdraw/", {})
    server.settled_plan()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--database", default="")
    variables = {"DATABASE_URL": parser.parse_args().database, "PYTHONPATH": str(Path(__file__).parents[1])}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        environment = os.environ | variables | {"GPUPLAN_HOME": str(folder / "home")}
        subprocess.run([*GPUPLAN, "migrate", "--verbosity", "0"], env=environment, check=True)
        with serving(folder, command=GPUPLAN, **variables) as server:
            in_django(server, "reference_day()")  # Not `--demo`, which keeps to SQLite.
            server.settled_plan()
            print("| | time | peak memory | slowest page | slowest replan |\n|---|---|---|---|---|")
            for provider, (runs, lines) in SIZES.items():
                path = folder / f"{provider}.csv.gz"
                in_django(server, f"invent({provider!r}, {runs}, {lines}, {str(path)!r})")
                server.settled_plan()
                measure(server, f"{runs:,} runs", partial(by_command, server, path), in_use=False)
            measure(server, "while in use", partial(by_command, server, path), in_use=True)
            measure(
                server, "uploaded, previewed and imported", partial(by_upload, server, path), in_use=False
            )


if __name__ == "__main__":
    main()
