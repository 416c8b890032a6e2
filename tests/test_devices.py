"""Device selection, the batch loader of GPU training, and the state of the caller's process."""

import threading

import numpy as np
import torch
from support import run_cli

import lidarseg
from lidarseg.inference.device import Device
from lidarseg.io.model_file import Model
from lidarseg.training import segmentation
from lidarseg.training.loader import load_batches


def test_auto_does_not_select_an_apple_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert Device.from_name("auto").torch_device.type == "cpu"


def test_one_thread_at_a_time_uses_an_apple_gpu():
    device, has_entered = Device(torch.device("mps"), bfloat16=False), threading.Event()

    def enter_device():
        with device.make_current():
            has_entered.set()

    thread = threading.Thread(target=enter_device)
    with device.make_current():
        thread.start()
        assert not has_entered.wait(0.2)
    thread.join()
    assert has_entered.is_set()


def test_predict_leaves_the_thread_count_and_random_state_of_torch(base):
    previous_count = torch.get_num_threads()
    torch.set_num_threads(3)
    random_state = torch.get_rng_state()
    try:
        lidarseg.predict(base, "out.las")
        assert torch.get_num_threads() == 3 and torch.equal(torch.get_rng_state(), random_state)
    finally:
        torch.set_num_threads(previous_count)


def test_training_learns_from_worker_processes_with_averaged_weights(base, monkeypatch, tmp_path):
    def load_in_processes(task, seed, size, steps):
        return load_batches(task.sampler, seed, size, steps, process_count=1)

    monkeypatch.setattr(segmentation.SegmentationTask, "generate_batches", load_in_processes)
    (tmp_path / "config.toml").write_text("steps = 30\nbatch = 2\nema_decay = 0.7")
    result = run_cli("train", "--data", base, "--config", tmp_path / "config.toml", "--epochs", 1, "--json").json
    assert result["validation"]["oa"] > 0.9
    assert all(np.isfinite(weights).all() for weights in Model.from_source(result["model"]).weights.values())
