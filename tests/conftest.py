import pytest
import torch
from serving import launched_kernels

from encfuse import inductor
from encfuse.ops import build, driver


def pytest_configure():
    if "encfuse" not in torch.compiler.list_backends():
        raise pytest.UsageError("torch.compile finds the backend by its entry point: run `pip install -e .`")


def pytest_collection_modifyitems(items):
    if not (torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)):
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU"))


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    torch._dynamo.reset()
    torch.backends.cudnn.allow_tf32 = False  # fp32 serves as a reference
    with torch.no_grad():
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def quick_device(device, monkeypatch):
    """Like `device`, but on the CPU the glue runs eagerly: Inductor's C++ takes long to build."""
    if device == "cpu":
        monkeypatch.setattr(inductor, "compile_glue", lambda module, *_: module.forward)
    return device


@pytest.fixture
def nan_filled():
    """New tensors start as NaN, so an element that no kernel writes cannot pass."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def launched():
    """The kernels that have been launched, in order."""
    with launched_kernels() as kernels:
        yield kernels


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    """An empty kernel cache, at a path that a shell would misread."""
    path = tmp_path / "a cache; $HOME `id`"
    monkeypatch.setenv("ENCFUSE_CACHE_DIR", str(path))
    return path


@pytest.fixture
def new_toolchain():
    """Forgets what is known of the compiler, before and after the test, and whenever it is called."""
    lookups = build.missing_compiler, build._toolchain_digest, driver.has_kernels

    def forget():
        for lookup in lookups:
            lookup.cache_clear()

    forget()
    yield forget
    forget()
