"""Saving and pickling, which every streamkm model supports."""

import abc
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from streamkm.checkpoint.stored import Snapshot


class SerializableModel(abc.ABC):
    """A model that is serialized as a snapshot. A pickle also holds any attributes that a subclass has added."""

    #: The attributes that `_restore_snapshot` sets, and that a pickle therefore omits.
    _restored_attributes: tuple[str, ...] = ()

    @abc.abstractmethod
    def _build_snapshot(self) -> Snapshot:
        """Return the model's complete state as snapshot structs. Arrays are not copied."""

    @abc.abstractmethod
    def _restore_snapshot(self, snapshot: Snapshot) -> None:
        """Initialize the model from `snapshot`. It is called instead of the constructor."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to one file, atomically. `streamkm.load` reads it.

        Parameters
        ----------
        path
            The output file. If `path` is a directory or ends in a slash, it becomes a new state directory for
            `streamkm run`.

        Examples
        --------
        >>> import tempfile
        >>> from streamkm import SGDKMeans, load
        >>> model = SGDKMeans(n_clusters=1)
        >>> model.learn_one({"amount": 5})
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     model.save(f"{directory}/model.skm")
        ...     load(f"{directory}/model.skm").centers
        {0: {'amount': 5.0}}
        """
        from streamkm.checkpoint.files import save

        save(self._build_snapshot(), path)

    def __getstate__(self) -> dict[str, Any]:
        from streamkm.checkpoint.container import encode

        attributes = {name: value for name, value in vars(self).items() if name not in self._restored_attributes}
        return {"snapshot": encode(self._build_snapshot()), "attributes": attributes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        from streamkm.checkpoint.container import decode

        self._restore_snapshot(decode(state["snapshot"]))
        vars(self).update(state["attributes"])
