"""Validation, log lines and TensorBoard events."""

import logging
import time
from collections.abc import Mapping

import numpy as np
import torch
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary

from sdk.imaging import metrics
from sdk.imaging.degradations import degrade_image
from sdk.imaging.resize import resize_bicubic
from trainers.data.batches import to_image
from trainers.data.dataset import DatasetSplits, ImagePair
from trainers.tasks.base import TrainingTask

log = logging.getLogger(__name__)

_SAMPLE_COUNT = 3
_SAMPLE_SIZE = 256


class TrainingLogger:
    """Writes events synchronously: `SummaryWriter` would report a full disk as a traceback from its own thread."""

    def __init__(self, task: TrainingTask, dataset: DatasetSplits, completed_steps: int) -> None:
        self.task, self.pairs = task, dataset.validation
        degradation = task.run.options.resolve_degradation(task.phase_options)
        if degradation.probability > 0.5 and not dataset.low_resolution:  # Validate on what most inputs are like.
            rng, images = np.random.default_rng(0), [pair.ground_truth for pair in self.pairs]
            self.pairs = [ImagePair(degrade_image(x, dataset.scale, degradation.profile, rng), x) for x in images]
        directory = task.run.directory / "tensorboard" / task.phase
        directory.mkdir(parents=True, exist_ok=True)
        self.writer = RecordWriter((directory / f"events.out.tfevents.{time.time_ns()}").open("wb", buffering=0))
        self._write_event(0, file_version="brain.Event:2")
        # Hides whatever a killed run logged after its last checkpoint.
        self._write_event(completed_steps + 1, session_log=SessionLog(status=SessionLog.START))

    def log_losses(self, step: int, losses: Mapping[str, float]) -> None:
        """Record the loss terms of `step`."""
        for name, value in losses.items():
            self._write_event(step, summary=summary.scalar(f"loss/{name}", value))

    def validate(self, step: int, progress: float) -> None:
        """Score the validation split, and record the scores and a few images."""
        task, scale = self.task, self.task.run.options.scale
        task.trainable.eval()
        with torch.no_grad():
            results = [(to_image(task.predict_validation(pair)[0]), pair) for pair in self.pairs]
        task.trainable.train()

        measures = {
            "psnr": lambda result, ground_truth: metrics.compute_psnr(result, ground_truth, scale),
            "laplacian_share": metrics.compute_laplacian_ratio,
            "edge_sharpness": metrics.measure_edge_sharpness,
            "excess_detail": metrics.measure_excess_detail,
        }
        scores = {name: np.mean([f(x, pair.ground_truth) for x, pair in results]) for name, f in measures.items()}
        for name, score in scores.items():
            self._write_event(step, summary=summary.scalar(f"validation/{name}", score))
        for index, (result, pair) in enumerate(results[:_SAMPLE_COUNT]):
            images = resize_bicubic(pair.low_resolution, scale), result, pair.ground_truth
            row = np.hstack([image[:_SAMPLE_SIZE, :_SAMPLE_SIZE] for image in images])
            self._write_event(step, summary=summary.image(f"bicubic_result_truth/{index}", row, dataformats="HWC"))
        log.info(
            "%s, step %d (%.0f%%): validation PSNR %.3f dB, edge sharpness %.3f, excess detail %.3f",
            *(task.phase, step, 100 * progress, scores["psnr"], scores["edge_sharpness"], scores["excess_detail"]),
        )

    def close(self) -> None:
        """Close the event file."""
        self.writer.close()

    def _write_event(self, step: int, **fields: object) -> None:
        self.writer.write(Event(wall_time=time.time(), step=step, **fields).SerializeToString())
