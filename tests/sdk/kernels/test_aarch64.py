"""A Jetson is Arm. The other tests check the native build, so an identical result under QEMU extends them to it."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

KERNELS = Path(__file__).parents[3] / "kernels"
TOOLS = ("gcc", "aarch64-linux-gnu-gcc", "qemu-aarch64")
# These overflows are undefined, so two architectures may agree on them only by chance.
TRAP_OVERFLOW = ("-fsanitize=signed-integer-overflow,float-cast-overflow", "-fsanitize-undefined-trap-on-error")


def compute_checksums(directory, compiler, extra_options=(), emulator=()):
    """Build the driver with the library's own compiler options, and return the lines that it prints."""
    options = re.search(r"target_compile_options\(sidelight PRIVATE (.*)\)", (KERNELS / "CMakeLists.txt").read_text())
    program = directory / compiler
    source = KERNELS / "testing/checksums.c"
    command = [compiler, "-std=gnu11", *options[1].split(), *extra_options, "-static", source, "-lm", "-o", program]
    subprocess.run(command, check=True)
    return subprocess.check_output([*emulator, program], text=True).splitlines()


@pytest.mark.skipif(
    not all(map(shutil.which, TOOLS)),
    reason="needs Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user",
)
def test_kernels_on_aarch64_equal_the_native_build(tmp_path):
    expected = compute_checksums(tmp_path, "gcc", TRAP_OVERFLOW)
    assert {line.split()[0].rstrip(":") for line in expected} == {"resize", "compose", "permutations", "marginals"}
    assert {line.split()[-2] for line in expected} == {"0"}
    assert compute_checksums(tmp_path, "aarch64-linux-gnu-gcc", emulator=["qemu-aarch64"]) == expected
