"""Weight files, in both formats of `torch.save`."""

import os
import pickle

import pytest
import torch

from sdk import ModelError
from sdk.torch_utils.state_dict import load_state_dict

both_formats = pytest.mark.parametrize("zipped", [True, False])


def save_checkpoint(content, path, zipped=False):
    torch.save(content, path, _use_new_zipfile_serialization=zipped)
    return path


@both_formats
def test_load_state_dict_round_trips_tensors(tmp_path, zipped):
    tensor = torch.arange(24.0).view(2, 3, 4)
    dtypes = torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool
    content = {
        "params": torch.nn.Sequential(torch.nn.Conv2d(2, 3, 3), torch.nn.BatchNorm2d(3)).state_dict(),
        "dtypes": [tensor.to(dtype) for dtype in dtypes],
        "views": [tensor, tensor[1, 1:, ::2], tensor.permute(2, 0, 1), torch.zeros(0, 3)],
        "parameter": torch.nn.Parameter(tensor + 1),
        "größe": 7,
    }
    loaded = load_state_dict(save_checkpoint(content, tmp_path / "a.pth", zipped))
    torch.testing.assert_close(loaded["parameter"].data, content.pop("parameter").data, rtol=0, atol=0)
    torch.testing.assert_close({key: loaded[key] for key in content}, content, rtol=0, atol=0)


@both_formats
def test_load_state_dict_rejects_objects_without_constructing_them(tmp_path, zipped):
    class MaliciousPayload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    (tmp_path / "plain.pth").write_bytes(pickle.dumps(MaliciousPayload()))
    for path in (save_checkpoint({"params": MaliciousPayload()}, tmp_path / "a.pth", zipped), tmp_path / "plain.pth"):
        with pytest.raises(ModelError, match="never loaded"):
            load_state_dict(path)
    assert not (tmp_path / "executed").exists()


def test_load_state_dict_rejects_truncated_legacy_file(tmp_path):
    data = save_checkpoint({"a": torch.ones(3), "b": torch.ones(2)}, tmp_path / "a.pth").read_bytes()
    for length in range(len(data)):
        (tmp_path / "truncated.pth").write_bytes(data[:length])
        with pytest.raises(ModelError, match="corrupt"):
            load_state_dict(tmp_path / "truncated.pth")
