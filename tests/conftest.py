import gc
import os
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

# Set before the libraries read them: no test may reach a model hub, W&B or a telemetry server.
os.environ |= {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"  # the models are too small to gain from threads

import pytest
import torch
from tqdm import tqdm

from cl_prompts.backbones.random_models import save_random_clip
from cl_prompts.data import downloads
from cl_prompts.laws.synthetic_images import write_synthetic_images
from cl_prompts.scenarios import load_benchmark
from tests.builders import SIZE, save_backbone

torch.set_num_threads(1)

# Tests fork children and kill them. tqdm's default lock is shared between processes, so a child
# killed while holding it would block its parent, and its monitor thread could hold it at a fork.
tqdm.set_lock(threading.RLock())
tqdm.monitor_interval = 0


def pytest_collection_finish():
    """Collect garbage less often, as a collection also scans the large imported libraries."""
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch):
    """Give each test its own working directory and data root, and allow only loopback downloads."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CLPROMPTS_DATA", str(tmp_path / "data-root"))
    urlopen = downloads.urlopen

    def open_loopback_url(url, **options):
        assert url.startswith("http://127.0.0.1:"), f"a test tried to download {url}"
        return urlopen(url, **options)

    monkeypatch.setattr(downloads, "urlopen", open_loopback_url)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    return save_backbone(tmp_path_factory.mktemp("vit"))


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    return save_random_clip(tmp_path_factory.mktemp("clip"), depth=3)


@pytest.fixture(scope="session")
def image_directory(tmp_path_factory):
    """Seven classes, with 8 training and 3 test images each."""
    root = tmp_path_factory.mktemp("images")
    write_synthetic_images(root / "train", 8)
    write_synthetic_images(root / "test", 3, seed=1)
    return root


@pytest.fixture
def stream(image_directory):
    """`image_directory` as a benchmark with tasks of 3, 2 and 2 classes."""
    return load_benchmark("folder", data=image_directory, image_size=SIZE, tasks=3)


@pytest.fixture
def server(tmp_path):
    """An HTTP server for the directory `folder` at `url`, which logs paths to `requests`."""
    directory, requests = tmp_path / "served", []
    directory.mkdir()

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *args):
            requests.append(self.path)

        def log_error(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=directory)) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{http.server_port}"

        def build_remote(name):
            return downloads.Remote(f"{url}/{name}", downloads.compute_sha256(directory / name))

        yield SimpleNamespace(folder=directory, url=url, requests=requests, remote=build_remote)
        http.shutdown()
