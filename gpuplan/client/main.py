"""The client's arguments, and how it ends."""

import argparse
import io
import os
import re
import sys
from typing import NoReturn

from gpuplan.client import credentials, job_request, output
from gpuplan.client.api import Api
from gpuplan.client.errors import Failure
from gpuplan.client.jobs import cancel, jobs, why
from gpuplan.client.login import login
from gpuplan.client.logs import logs
from gpuplan.client.submit import submit

EXIT_USAGE, EXIT_INTERRUPTED, EXIT_BROKEN_PIPE = 2, 130, 141
ACTIONS = {"submit": submit, "jobs": jobs, "why": why, "logs": logs, "cancel": cancel}
ABOUT = {
    "login": "Keep the server's address and a token, which is asked for or read from standard input.",
    "submit": "Submit an sbatch script, a YAML file, or the command after --. Flags win over the file.",
    "jobs": "List your teams' open jobs, and the latest that ended within a day.",
    "why": "Say why a job waits, is late or is rented, and what would help.",
    "logs": "Print a job's log.",
    "cancel": "Cancel jobs, or arrays with all their jobs.",
}
JOB_HELP = "a job's number, or 17_3 for the index 3 of the array 17"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        output.remark(f"{message}. See {self.prog} --help.")
        sys.exit(EXIT_USAGE)


def run(name: str, arguments: list[str]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name may have letters that the terminal lacks.
        sys.stdout.reconfigure(errors="replace")
    cut = arguments.index("--") if name == "submit" and "--" in arguments else len(arguments)
    given = _parser(name).parse_intermixed_args(arguments[:cut])
    given.command = arguments[cut + 1 :]
    try:
        status = login(given) if name == "login" else ACTIONS[name](Api(credentials.current()), given)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        output.remark("Interrupted. Jobs that were submitted go on.")
        return EXIT_INTERRUPTED
    except BrokenPipeError:  # as with `| head`. Python would flush again on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_BROKEN_PIPE
    except Failure as error:
        output.remark(str(error))
    except EOFError:
        output.remark("No token was given.")
    except OSError as error:
        output.remark(f"{error.filename}: {error.strerror}." if error.filename else str(error))
    except KeyError as error:
        output.remark(f"The server's answer lacks {error}. Is it gpuplan, of the same version?")
    return 1


def _parser(name: str) -> _Parser:
    usage = "%(prog)s [options] FILE [ARGUMENT ...]\n       %(prog)s [options] -- COMMAND ..."
    parser = _Parser(f"gpuplan {name}", usage if name == "submit" else None, ABOUT[name], allow_abbrev=False)
    add = parser.add_argument
    add("--json", action="store_true", help="print one JSON document")
    if name == "login":
        add("address", nargs="?", metavar="ADDRESS", help="default: GPUPLAN_URL")
    elif name == "submit":
        add("--dry-run", "--test-only", action="store_true", help="only show what it would get")
        add("-W", "--wait", action="store_true", help="wait for its end, and exit with its status")
        add("-f", "--follow", action="store_true", help="as --wait, and print its log meanwhile")
        add("--idempotency-key", metavar="TEXT", help="a repeat with the same text submits nothing new")
        job_request.add_arguments(parser)
    elif name == "jobs":
        add("job", nargs="?", metavar="ID", type=_job, help="only this job, or the jobs of this array")
        add("--all", action="store_true", help="also all that are over")
        owner = parser.add_mutually_exclusive_group()
        owner.add_argument("--mine", "--me", action="store_true", help="only your own")
        owner.add_argument("-u", "--user", metavar="NAME")
        add("--team")
        add("--project")
        add("--state", help="such as running or failed; it lists an array's single jobs too")
        add("--limit", type=_positive, metavar="N", help="only the newest")
    elif name == "cancel":
        add("jobs", nargs="+", metavar="ID", type=_job, help=JOB_HELP)
    else:
        add("job", metavar="ID", type=_job, help=JOB_HELP)
    if name == "logs":
        add("-f", "--follow", action="store_true", help="go on until the job is over")
    return parser


def _job(text: str) -> str:
    if not re.fullmatch(r"[0-9]{1,18}(_[0-9]{1,9})?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a job's number")
    return text


def _positive(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,8}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 on")
    return int(text)
