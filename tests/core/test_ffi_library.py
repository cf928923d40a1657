"""Loading the native libraries: broken installations, FFI versions and processor features."""

import ctypes
import os
import pathlib
import platform
import re
import subprocess

import jax
import pytest

from jaxops._core import ffi_library, ffi_version
from tests.support import in_new_process

FEATURES = pathlib.Path(__file__).parents[2] / "ffi/cpu/features.cc"
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86-64 has a choice")

# A library whose handlers do nothing but tell XLA their version.
STUB = """
#include "xla/ffi/api/c_api.h"
#define HANDLER(name) void* jaxops_##name(XLA_FFI_CallFrame* frame) { return Describe(frame); }
static void* Describe(XLA_FFI_CallFrame* frame) {
  XLA_FFI_Metadata* metadata = ((XLA_FFI_Metadata_Extension*)frame->extension_start)->metadata;
  metadata->api_version.major_version = MAJOR, metadata->api_version.minor_version = MINOR;
  return nullptr;
}
extern "C" {
int64_t jaxops_ffi_major = MAJOR, jaxops_ffi_minor = MINOR;
int jaxops_widest_instruction_set() { return 0; }
HANDLER(gemv) HANDLER(rms_norm) HANDLER(rms_norm_backward) HANDLER(encode) HANDLER(allclose)
}
"""


def compiler(*arguments, source=""):
    command = [os.environ.get("CXX", "c++"), "-xc++", *map(str, arguments), "-"]
    return subprocess.run(command, input=source, text=True, capture_output=True, check=True).stdout


def build(path, source, *flags):
    compiler("-shared", "-fPIC", f"-I{jax.ffi.include_dir()}", "-o", path, *flags, source=source)
    return str(path)


def stub(path, version):
    return build(path, STUB, f"-DMAJOR={version[0]}", f"-DMINOR={version[1]}")


def run_with(package, code):
    """Runs the code in a process whose jaxops takes its libraries from `package / "_lib"`."""
    setup = f"""
import importlib.resources as resources, pathlib, jax, pytest
files = resources.files
resources.files = lambda name: pathlib.Path({str(package)!r}) if name == "jaxops" else files(name)
import jaxops
from jaxops._core import ffi_library
x = jax.numpy.ones(4)
"""
    return in_new_process("-c", setup + code)


@pytest.mark.parametrize(
    ("install", "message"),
    [
        (lambda path: None, "portable.so is missing. Reinstall"),
        (lambda path: path.write_text("?"), "portable.so does not load .* Reinstall"),
        (lambda path: build(path, ""), "another version of jaxops. Reinstall"),
        (lambda path: stub(path, (0, 99)), "version 0.99 .* Upgrade jaxlib"),
        (lambda path: stub(path, (0, 0)), "version 0.0 .* too old .* Upgrade jaxops"),
    ],
    ids=["missing", "unloadable", "stale", "too new", "too old"],
)
def test_a_broken_cpu_library_leaves_jax_working(tmp_path, monkeypatch, install, message):
    monkeypatch.delenv("JAXOPS_CPU_INSTRUCTIONS", raising=False)
    (tmp_path / "_lib").mkdir()
    install(tmp_path / "_lib/libjaxops_portable.so")
    code = f"""
with pytest.raises(RuntimeError, match={message!r}):
    jaxops.rms_norm(x, implementation="ffi")
print(jaxops.rms_norm(x, eps=0, implementation="xla").sum())
"""
    assert float(run_with(tmp_path, code)) == 4


@pytest.mark.parametrize(
    ("install", "message"),
    [
        (lambda path: None, "built without nvcc"),
        (lambda path: path.write_text("?"), "cuda.so does not load"),
        (lambda path: stub(path, (0, 99)), "Upgrade jaxlib"),
    ],
    ids=["missing", "unloadable", "too new"],
)
def test_a_broken_cuda_library_leaves_the_cpu_kernels_working(tmp_path, install, message):
    (tmp_path / "_lib").mkdir()
    for name in ffi_library.supported_instruction_sets():
        (tmp_path / f"_lib/libjaxops_{name}.so").symlink_to(str(ffi_library.library_path(name)))
    install(tmp_path / "_lib/libjaxops_cuda.so")
    code = """
assert jaxops.rms_norm(x, eps=0, implementation="ffi").sum() == 4 and not ffi_library.has_cuda()
print(ffi_library.why_no_cuda())
"""
    assert message in run_with(tmp_path, code)


def test_a_wrong_instruction_set_is_an_error(monkeypatch):
    monkeypatch.setenv("JAXOPS_CPU_INSTRUCTIONS", "mmx")
    with pytest.raises(ValueError, match="JAXOPS_CPU_INSTRUCTIONS='mmx'; this processor has"):
        ffi_library.register_handlers()


def test_jaxlib_refuses_exactly_the_versions_that_conflict(tmp_path):
    jax.devices("cpu")
    major, minor = ffi_version.of_jaxlib()
    for version in [(0, 0), ffi_version.KNOWN_MINIMUM, (major, minor), (major, minor + 1)]:
        path = stub(tmp_path / f"{version}.so", version)
        handler = jax.ffi.pycapsule(ctypes.CDLL(path).jaxops_gemv)
        if ffi_version.conflict(path, version):
            with pytest.raises(jax.errors.JaxRuntimeError, match="API version"):
                jax.ffi.register_ffi_target(path, handler)
        else:
            jax.ffi.register_ffi_target(path, handler)


def test_a_jaxlib_whose_minimum_is_unknown_is_asked(tmp_path, monkeypatch):
    monkeypatch.setattr(ffi_version, "KNOWN_UP_TO", (0, 0))
    assert "too old" in ffi_version.conflict(stub(tmp_path / "old.so", (0, 0)), (0, 0))
    assert ffi_version.conflict(stub(tmp_path / "fine.so", (0, 3)), (0, 3)) is None


@on_x86
@pytest.mark.parametrize(
    ("lacking", "widest"),
    [("nothing", "avx512"), ("avx512vl", "avx2"), ("f16c", "portable"), ("fma", "portable")],
)
def test_a_processor_that_lacks_a_feature_gets_a_narrower_library(tmp_path, lacking, widest):
    processor = f'-D__builtin_cpu_supports(feature)=__builtin_strcmp(feature, "{lacking}")'
    library = ctypes.CDLL(build(tmp_path / "features.so", FEATURES.read_text(), processor))
    assert ffi_library.INSTRUCTION_SETS[library.jaxops_widest_instruction_set()] == widest


@on_x86
def test_the_flags_imply_no_vector_feature_that_goes_untested():
    def turned_on(*flags):
        macros = compiler("-dM", "-E", "-march=x86-64", *flags)
        names = re.findall(r"#define __((?:AVX|S?SSE|FMA|F16C|BMI|POPCNT)\w*)__ 1", macros)
        return {name.lower().replace("_", ".") for name in names}

    tested = re.findall(r'JAXOPS_NEEDS\(\w+, "(.+)"\)', FEATURES.read_text())
    assert turned_on(*(f"-m{feature}" for feature in tested)) - turned_on() == set(tested)
