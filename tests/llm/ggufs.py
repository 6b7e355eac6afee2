"""Reads and rewrites GGUF files, for tests of what fucina makes of them."""

import gguf
import numpy as np

from fucina.llm.gguf import lay_out, read_gguf, write_gguf


def stored_rows(file, name):
    return file.read_rows(name, 0, file.tensors[name].rows)


def contents(path):
    """Return each tensor's format and bytes."""
    file = read_gguf(path)
    return {name: (t.format, stored_rows(file, name).tobytes()) for name, t in file.tensors.items()}


def weights(file, name):
    """Return a tensor's values as float32, unpacked by the `gguf` package."""
    tensor = file.tensors[name]
    kind = gguf.GGMLQuantizationType(tensor.format.ggml_type)
    return np.array(gguf.dequantize(stored_rows(file, name), kind)).reshape(tensor.shape)


def rewrite(source, output, keys=(), tensors=(), keep=lambda key: True):
    """Copy a file with some changes. `tensors` maps a name to (shape, format, rows).

    None, in `keys` or `tensors`, removes the entry.
    """
    file = read_gguf(source)
    metadata = file.typed_metadata() | dict(keys)
    metadata = {key: value for key, value in metadata.items() if value is not None and keep(key)}
    stored = {
        name: (t.shape, t.format, stored_rows(file, name)) for name, t in file.tensors.items()
    }
    stored = {name: entry for name, entry in (stored | dict(tensors)).items() if entry is not None}
    placed = lay_out((name, shape, format) for name, (shape, format, _) in stored.items())
    write_gguf(output, metadata, placed, lambda tensor: [stored[tensor.name][2]])
    return output


def without_fucina_keys(source, output):
    return rewrite(source, output, keep=lambda key: not key.startswith("fucina."))


def split(source, folder, count):
    """Cut a file into parts as llama-gguf-split does, and return their paths."""
    file, paths = read_gguf(source), []
    for number, names in enumerate(np.array_split(list(file.tensors), count)):
        keys = {
            "split.no": np.uint16(number),
            "split.count": np.uint16(count),
            "split.tensors.count": np.int32(len(file.tensors)),
        }
        placed = lay_out(
            (n, file.tensors[n].shape, file.tensors[n].format) for n in map(str, names)
        )
        paths.append(folder / f"{source.stem}-{number + 1:05}-of-{count:05}.gguf")
        metadata = keys if number else file.typed_metadata() | keys
        write_gguf(paths[-1], metadata, placed, lambda tensor: [stored_rows(file, tensor.name)])
    return paths
