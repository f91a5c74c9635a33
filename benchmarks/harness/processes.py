"""Subprocesses and their memory. The memory functions need Linux."""

import resource
import subprocess
import sys
from pathlib import Path

_COMMAND_PATH = Path(sys.executable).with_name("sidelight")
_PRINT_PEAK_KILOBYTES = "print(next(line.split()[1] for line in open('/proc/self/status') if line.startswith('VmHWM')))"


def run_command(*arguments: object) -> str:
    """Run `sidelight` with these arguments, and return its standard output."""
    return _run_process(_COMMAND_PATH, *arguments)


def run_python(code: str, *arguments: object) -> tuple[str, float]:
    """Run `code` in a new interpreter that has imported `sys` and `sdk`. Return its output and its peak megabytes."""
    output = _run_process(sys.executable, "-c", f"import sys, sdk\n{code}\n{_PRINT_PEAK_KILOBYTES}", *arguments)
    *lines, kilobytes = output.splitlines()
    return "\n".join(lines), int(kilobytes) / 1000


def measure_command_memory(*arguments: object) -> float:
    """Run `sidelight` with these arguments, and return its peak megabytes."""
    code = (
        "import importlib.metadata\n"
        "(command,) = importlib.metadata.entry_points(group='console_scripts', name='sidelight')\n"
        "if status := command.load()(): sys.exit(status)"
    )
    return run_python(code, *arguments)[1]


def get_resident_megabytes() -> float:
    """Return this process's resident set size."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def _run_process(*arguments: object) -> str:
    return subprocess.run(list(map(str, arguments)), check=True, stdout=subprocess.PIPE, text=True).stdout
