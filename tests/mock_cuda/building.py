"""Build the mock for the installed PyTorch, with `g++` and the headers that come with its wheels."""

import hashlib
import importlib.util
import re
import subprocess
import tempfile
from pathlib import Path

SOURCES = sorted(Path(__file__).parent.glob("*.cpp"))
_HEADERS = "cudnn_*", "cusparse", "cusolverDn", "cufftXt"
_IMPORTED = re.compile(r"(\w+)@libcu(?:dart|blas|blasLt|dnn|sparse|fft|solver|pti)\.")
_SIZE = re.compile(r"\s*(size_t|int|int64_t)\s*\*")


def folders(package):
    spec = importlib.util.find_spec(package)
    return [Path(each) for each in spec.submodule_search_locations] if spec else []


def built(cache):
    """The folder that holds `libcuda.so.1`."""
    clients = sorted(path for name in ("torch", "torchvision") for each in folders(name) for path in _libraries(each))
    if not any(path.name == "libtorch_cuda.so" for path in clients):
        raise SystemExit("error: the mock needs a CUDA build of PyTorch, on Linux")
    inputs = [path.read_bytes() for path in (*SOURCES, Path(__file__))] + [
        (each, each.stat().st_size) for each in clients
    ]
    folder = cache / hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
    if not folder.exists():
        draft = Path(tempfile.mkdtemp(dir=cache))
        _compile(clients, draft)
        draft.rename(folder)
    return folder


def _libraries(package):
    return [*package.glob("*.so"), *package.glob("lib/*.so")]


def _compile(clients, folder):
    headers = [found for each in folders("nvidia") for found in each.glob("*/include")]
    headers += [each / "backends/nvidia/include" for each in folders("triton")]  # It alone has `crt/`.
    include = [f"-I{each}" for each in headers]
    text = "".join(path.read_text() for each in headers for name in _HEADERS for path in each.glob(f"{name}.h"))
    declared = re.sub(r"(?s)/\*.*?\*/|//[^\n]*", "", text)
    driver = re.findall(r"CUresult\s+(cu\w+)", _run("gcc", "-E", *include, "-", input="#include <cuda.h>"))
    parameters = dict(re.findall(r"\b(cu\w+)\s*\(([^()]*)\)\s*;", declared))
    names = {*_IMPORTED.findall(_run("nm", "-Du", *clients)), *driver}
    stubs = "void mock_library_call(const char *);\n" + "".join(_stub(name, parameters.get(name, "")) for name in names)
    _run("gcc", "-fPIC", "-c", "-xc", "-", "-o", folder / "stubs.o", input=stubs)
    options = "-std=c++17", "-fPIC", "-shared", "-Wl,-soname,libcuda.so.1", "-Wno-deprecated-declarations"
    _run("g++", *options, *include, *SOURCES, folder / "stubs.o", "-o", folder / "libcuda.so.1")
    (folder / "libcuda.so").symlink_to("libcuda.so.1")


def _stub(name, declaration):
    """A function that succeeds, and gives way to one of the same name in the sources."""
    parameters = declaration.split(",")
    if re.match(r"(__)?cuda|cu[A-Z]|cupti|cufftCreate", name):
        body = ""
    elif name.startswith("cudnnBackend"):
        body = "return 3000;"  # CUDNN_STATUS_NOT_SUPPORTED
    elif re.search("Size|MakePlan|SpGEMM_(work|compute)", name):  # The caller allocates as much as it is told.
        sizes = ((index, _SIZE.match(each)) for index, each in enumerate(parameters))
        body = "".join(f"if (a{n}) *({'int' if size[1] == 'int' else 'long'} *)a{n} = 0;" for n, size in sizes if size)
    elif re.search("[cC]reate", name):
        body = "*(void **)a0 = a0;"  # Any handle but null.
    else:
        body = "" if re.search("[SG]et|[dD]estroy|Restore", name) else f'mock_library_call("{name}");'
    arguments = ", ".join(f"void *a{index}" for index in range(len(parameters)))
    return f"__attribute__((weak)) int {name}({arguments}) {{ {body} return 0; }}\n"


def _run(*command, **options):
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, timeout=300, **options).stdout
