"""The frozen encoder's output for each clip, computed once and kept on disk for the run."""

import hashlib
import os
import shutil
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gaudi_audio.data.clips import Clip, ClipReader
from gaudi_audio.data.packing import SLOTS_PER_PASS, ConvStack, as_tensors, fill_bins, pack_waveforms
from gaudi_core.common.errors import FullDisk
from gaudi_core.common.files import checksum, write_text
from gaudi_core.common.prefetch import prefetch
from gaudi_core.common.progress import track
from gaudi_core.runtime.base import Runtime
from gaudi_core.runtime.world import current_world
from gaudi_core.training.inference import Inference, read_outputs
from gaudi_core.training.task import Batch

_MOST_OF_FREE_DISK = 0.5  # checkpoints need the rest


class ClipCache(ABC):
    """Files of `[frames, channels]` blocks, as raw bytes, because NumPy has no bf16. Each rank fills one."""

    def __init__(self, clips: Sequence[Clip], reader: ClipReader, channels: int, runtime: Runtime) -> None:
        distinct, world = list({clip.digest: clip for clip in clips}.values()), current_world()
        self._clips = distinct[world.rank :: world.size]
        self._reader = reader
        self._runtime = runtime
        self.dtype = runtime.dtype
        self.frame_bytes = channels * self.dtype.itemsize
        self._places: dict[bytes, tuple[int, int]] = {}
        self._sizes = [0] * world.size
        for index, clip in enumerate(distinct):
            part = index % world.size
            self._places[clip.digest] = part, self._sizes[part]
            self._sizes[part] += self._frames(clip) * self.frame_bytes
        self._files: list[int] = []

    @abstractmethod
    def _frames(self, clip: Clip) -> int: ...

    @abstractmethod
    def _encode(self, encode: Inference, threads: int) -> Iterator[tuple[Clip, Tensor]]:
        """Each of this rank's clips, with its features on the host."""

    def __contains__(self, clip: Clip) -> bool:
        return clip.digest in self._places

    def read(self, clip: Clip) -> NDArray[np.uint8]:
        part, offset = self._places[clip.digest]
        content = os.pread(self._files[part], self._frames(clip) * self.frame_bytes, offset)
        return np.frombuffer(content, np.uint8).reshape(-1, self.frame_bytes)

    def open(
        self,
        folder: Path,
        encoder: torch.nn.Module,
        most_gb: float,
        threads: int,
        hidden: bool,
        through: torch.nn.Module | None = None,
    ) -> bool:
        """Reuse an interrupted run's files if they are whole, else fill new ones. False where that cannot be.

        `through` is the compiled module that runs `encoder`, if that is not compiled on its own.
        """
        runtime, world, key = self._runtime, current_world(), self._key(encoder)
        paths = [folder / f"{key}-{part}.features" for part in range(world.size)]
        path, problem = paths[world.rank], None
        receipt = path.with_suffix(".crc32")
        is_whole = path.exists() and receipt.exists() and receipt.read_bytes() == checksum(path).encode()
        if not all(world.gather(is_whole)):
            if world.local_rank == 0:
                shutil.rmtree(folder, ignore_errors=True)
            world.barrier()
            try:
                folder.mkdir(parents=True, exist_ok=True)
                if (size := sum(self._sizes)) > most_gb * 1e9:
                    raise OSError(f"it needs {size / 1e9:.3g} GB, which is over --max_encoder_cache_gb {most_gb:g}")
                if size > _MOST_OF_FREE_DISK * shutil.disk_usage(folder).free:
                    raise OSError(f"it needs {size / 1e9:.1f} GB, which is over half of the free disk")
                self._fill(path, self._encode(Inference(through or encoder, runtime), max(threads, 1)), hidden)
                write_text(receipt, checksum(path))
            except (OSError, FullDisk) as error:
                problem = str(error)
        problem = next(filter(None, world.gather(problem)), None)
        if not (problem or all(world.gather(all(map(Path.exists, paths))))):
            problem = "the machines do not share --output_dir"
        if problem:
            shutil.rmtree(folder, ignore_errors=True)
            runtime.record.fall_back("the encoder cache", "the encoder in every epoch", problem)
            return False
        self._files = [os.open(each, os.O_RDONLY) for each in paths]
        for file in self._files:
            weakref.finalize(self, os.close, file)
        return True

    def _key(self, encoder: torch.nn.Module) -> str:
        key = hashlib.sha256(repr((self.dtype, self._reader, encoder)).encode())
        for weight in encoder.state_dict().values():
            key.update(weight.cpu().float().numpy().tobytes())
        key.update(b"".join(self._places) + bytes(len(self._sizes)))
        return key.hexdigest()

    def _fill(self, path: Path, encoded: Iterator[tuple[Clip, Tensor]], hidden: bool) -> None:
        with path.open("wb") as file:
            for clip, features in track(encoded, "Encoding clips", len(self._clips), hidden=hidden):
                file.seek(self._places[clip.digest][1])
                file.write(features.contiguous().view(torch.uint8).numpy().data)


class FeatureCache(ClipCache):
    """Of Wav2Vec2's convolutional encoder."""

    def __init__(
        self, clips: Sequence[Clip], reader: ClipReader, conv: ConvStack, channels: int, runtime: Runtime
    ) -> None:
        self._conv = conv
        super().__init__(clips, reader, channels, runtime)
        longest = max(conv.slots(clip.samples) for clip in clips)
        self._capacity = SLOTS_PER_PASS if runtime.max_shapes is None else max(longest, SLOTS_PER_PASS)

    def _frames(self, clip: Clip) -> int:
        return self._conv.frames(clip.samples)

    def _encode(self, encode: Inference, threads: int) -> Iterator[tuple[Clip, Tensor]]:
        sizes = [self._conv.slots(clip.samples) for clip in self._clips]

        def collate(rows: list[int]) -> Batch:
            used = sum(sizes[row] for row in rows)
            slots = max(used, self._capacity)
            arrays, _ = pack_waveforms([self._reader.read(self._clips[row]) for row in rows], slots, self._conv)
            return Batch(as_tensors(arrays), rows, count=0, tokens=used, positions=slots)

        for batch, outputs in read_outputs(prefetch(collate, fill_bins(sizes, self._capacity), threads), encode):
            start = 0
            for row in batch.rows:
                clip = self._clips[row]
                yield clip, outputs["features"][start : start + self._frames(clip)]
                start += sizes[row]
