"""`python -m planner.engine`: the same as `gpuplan solve`."""

import argparse
import sys

from planner.engine.cli import add_arguments, run

parser = argparse.ArgumentParser(prog="python -m planner.engine", description="Plan one scenario file.")
add_arguments(parser)
sys.exit(run(parser.parse_args()))
