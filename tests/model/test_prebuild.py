import torch

from actors.backends.cuda.prebuild import prebuild_attention, prebuild_small_kernels
from actors.config import EngineConfig
from actors.models.locating import open_checkpoint
from actors.worker.runner import ModelRunner
from tests.model.checkpoints import tiny_llama
from tests.model.flashinfer_stand_in import emulate_gpu


def test_a_start_compiles_nothing_that_the_image_has_not(tmp_path, monkeypatch):
    model = tiny_llama(tmp_path, dtype=torch.bfloat16, max_position_embeddings=64)
    calls = emulate_gpu(monkeypatch)
    prebuild_attention("bfloat16:64")
    prebuild_small_kernels()
    prebuilt = calls["compile"], calls["compile small"]

    ModelRunner(open_checkpoint(str(model)), EngineConfig()).free_device_bytes(64, 2)

    assert calls["multi-item run"]
    assert (calls["compile"], calls["compile small"]) == prebuilt
