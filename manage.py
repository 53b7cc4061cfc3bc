#!/usr/bin/env python3
"""`python manage.py X` is `gpuplan X`."""

from gpuplan.cli import main

if __name__ == "__main__":
    main()
