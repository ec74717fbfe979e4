"""A safetensors file, read one tensor at a time."""

from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from kame_engine.errors import KameError
from kame_engine.model.weights import Shape

_PICKLES = (".pt", ".pth", ".bin", ".ckpt", ".pkl", ".th")


class TensorFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        if path.suffix in _PICKLES:
            raise KameError(f"{path} is a pickle, which can run code when it is read. Convert it to safetensors.")
        try:
            # Not mapped: the pages of a mapping stay resident, and one larger than memory may be refused.
            self._file = safe_open(path, "pt", backend="pread")
        except (SafetensorError, OSError) as error:
            raise self._damaged(error) from None
        slices = {name: self._file.get_slice(name) for name in self._file.keys()}  # noqa: SIM118
        self.shapes: dict[str, Shape] = {name: tuple(piece.get_shape()) for name, piece in slices.items()}
        self.integers = {name for name, piece in slices.items() if piece.get_dtype()[0] in "IU"}

    def read(self, name: str, rows: slice | None = None) -> Tensor:
        try:
            return self._file.get_tensor(name) if rows is None else self._file.get_slice(name)[rows]
        except (SafetensorError, OSError) as error:
            raise self._damaged(error) from None

    def _damaged(self, error: Exception) -> KameError:
        return KameError(
            f"{self.path} is truncated or is not a safetensors file ({error}). "
            "Download it again; in a git clone, run `git lfs pull`."
        )
