import json

import numpy as np

from fucina.splat.formats import save
from fucina.splat.splats import Splats


def test_render_names_its_files_in_json(command, tmp_path):
    means, zeros = np.eye(3, dtype=np.float32), np.zeros((3, 3), np.float32)
    quats = np.eye(3, 4, dtype=np.float32)
    save(tmp_path / "a.ply", Splats(means, zeros, quats, zeros[:, 0], zeros[:, None]))
    flags = "--orbit", 2, "--size", "16x16", "--device", "cpu", "--json"
    _, out, _ = command("splat", "render", tmp_path / "a.ply", "-o", tmp_path / "out", *flags)
    written = sorted(map(str, (tmp_path / "out").iterdir()))
    assert (json.loads(out), len(written)) == ({"paths": written}, 2)
