"""Puts the runner and its order into a launch request, so that a machine downloads nothing."""

import ast
import base64
import json
import re
import zlib
from functools import cache
from pathlib import Path
from typing import Any

from fleet.backends.interface import Order
from fleet.backends.launch import Script, split_script
from fleet.backends.runner import script_runner
from fleet.backends.slurm.sbatch.directives import interpreter

FIELDS = (
    "key", "job_id", "command", "environment", "machines", "input", "output", "checkpoints", "state",
    "checkpoint_seconds", "grace_seconds", "stop_at", "deadline", "keep_disks", "report_url", "metadata_url",
)  # fmt: skip
JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
# RunPod expands {{ RUNPOD_SECRET_x }} in a variable, and Kubernetes expands $(X).
ESCAPES = {ord(sign): f"\\u{ord(sign):04x}" for sign in "{}$"}


class _Strip(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) else node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        return self.generic_visit(node)

    def visit_arg(self, node: ast.arg) -> ast.arg:
        return ast.arg(node.arg)


@cache
def _packed(name: str) -> str:
    tree = _Strip().visit(ast.parse(Path(__file__).with_name(name).read_bytes()))
    source = re.sub(r"(?m)^(?: {4})+", lambda indent: " " * (len(indent[0]) // 4), ast.unparse(tree))
    return base64.b64encode(zlib.compress(source.encode(), 9)).decode()


def runner_command(name: str = "runner.py") -> list[str]:
    # -c puts the working folder on the path, where a project's own random.py would hide the library's.
    start = "import sys;sys.path[:]=filter(None,sys.path);import base64,zlib"
    return ["python3", "-c", f'{start};exec(zlib.decompress(base64.b64decode("{_packed(name)}")))']


def runner_variables(order: Order) -> dict[str, str]:
    values = {name: getattr(order, name) for name in FIELDS}
    values["environment"] = dict(sorted(order.environment.items()))
    values["secrets"] = sorted(order.secrets)  # the variables whose values it redacts
    if order.script:
        values |= _through_script_runner(order, order.script)
    text = JSON_STRING.sub(lambda string: string[0].translate(ESCAPES), json.dumps(values))
    return {"GPUPLAN_RUN": text, "GPUPLAN_TOKEN": order.token}


def _through_script_runner(order: Order, script: Script) -> dict[str, Any]:
    """The script goes in a variable, since all users of a node can read a command line."""
    if script.is_batch:
        text, arguments = split_script(order.command)
    else:
        text = ""
        arguments = ["/bin/sh", "-c", order.command] if isinstance(order.command, str) else [*order.command]
    task = {name: getattr(script, name) for name in ("directory", "input", "output", "error", "append")}
    task |= {"text": text, "interpreter": interpreter(text), "arguments": arguments}
    task |= {"machines": order.machines, "on_slurm": bool(script.nodes or script.directory)}
    environment = {**script.variables, **order.environment}
    environment[script_runner.VARIABLE] = json.dumps(task, ensure_ascii=False)
    return {
        "command": runner_command("script_runner.py"),
        "environment": dict(sorted(environment.items())),
        "machines": order.runners,
    }
