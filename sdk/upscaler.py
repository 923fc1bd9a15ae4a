"""`Upscaler`, the class that users call."""

import os
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import chain, islice
from operator import length_hint
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import numpy as np

from sdk.adapters.array import ArrayAdapter, is_cuda_array, is_single_image
from sdk.adapters.cuda_streams import collect_stream_handles
from sdk.config import ChannelOrder, Layout, Matching, PrecisionOption, UpscalerConfig
from sdk.errors import InputTypeError, ModelError, OptionError
from sdk.inference.output_size import SizeOption, resolve_output_size, validate_size_options
from sdk.inference.programs import RESULT
from sdk.inference.tile_cache import TileCache
from sdk.models.architectures import STAGES, StageName
from sdk.models.catalog import DEFAULT_MODEL, select_default_model
from sdk.session import Session
from sdk.utils.concurrency import complete_ordered, complete_when_ready
from sdk.utils.validation import MAX_PIXELS, validate_image_size, validate_integer

if TYPE_CHECKING:
    from sdk.reference.alignment.registration import ReferenceReport
    from sdk.reference.sources import ReferenceProvider

BackendOption = Literal["auto", "tensorrt", "torch", "onnxruntime", "winograd", "openvino"]


class _FrameHandler(NamedTuple):
    create_task: Callable[[Any], Callable[[], Any]]
    runs_on_submit: bool
    """`create_task` queues the work on a GPU, so that no thread is needed to overlap frames."""


_inherited_sessions: list[Session] = []
"""A forked child never frees its parent's sessions: their destructors wait for threads that it does not have."""


@dataclass(frozen=True)
class Info:
    """What an `Upscaler` runs, and on what."""

    model: str
    stages: tuple[StageName, ...]
    """The stages that run."""
    scale: int
    backend: str
    device: str
    precision: str
    """Like `backend`, that of the latest image, as `auto` depends on its format. Initially that of 8-bit RGB."""

    @property
    def accepts_references(self) -> bool:
        """Whether a stage that uses reference images can run."""
        return any(STAGES[stage].role == "reference" for stage in self.stages)

    @property
    def has_texture_stage(self) -> bool:
        """Whether a stage that synthesizes texture runs."""
        return any(STAGES[stage].role == "texture" for stage in self.stages)


def create_no_references_error(info: Info) -> OptionError:
    """Return the error for references that are passed to a model that cannot use them."""
    alternative = select_default_model("dhn", info.scale)
    return OptionError(f"{info.model} cannot use references. Omit them, or use the model {alternative}.")


@dataclass(frozen=True)
class Explanation:
    """The result of `Upscaler.explain`."""

    result: Any
    stages: Mapping[str, Any]
    """An image of each stage that ran, of the same type as the result. A signed one is added to mid-gray."""
    references: tuple["ReferenceReport", ...] = ()
    """A report on each reference image."""

    @property
    def detail_map(self) -> np.ndarray | None:
        """H×W×N: the fraction of the detail at each input pixel that each reference gave. `None` if none was used."""
        shares = [report.share for report in self.references]
        template = next((share for share in shares if share is not None), None)
        return None if template is None else np.dstack([0 * template if share is None else share for share in shares])


class Upscaler:
    """Upscales images with a model, on the fastest available backend.

    It is thread-safe. A pickled or forked copy loads the model again when it is first used.

    Args:
        model: A pretrained model's name, or an `.onnx`, `.plan`, `.pth` or `.safetensors` file.
        backend: The inference runtime.
        device: `cpu`, `cuda`, `cuda:N` or a GPU index. `None` uses a GPU if one works.
        precision: `auto` is the fastest that is accurate enough for the bit depth of each input.
        tile: The side length of a tile in input pixels, without its halo. `None` chooses one; 0 disables tiling.
        streams: The number of tiles or frames in flight. `None` chooses one.
        detail: 0 runs only the first stage, 1 all the stages; values between them blend the two results.
        channel_order: The channel order of arrays.
        layout: The axis order of arrays.
        matching: How DHN aligns references: by dense optical `flow`, or by the published matching of `patches`.

    Raises:
        OptionError: An option has an invalid value.
        NotFoundError: `model` does not exist.
        ModelError: `model` is corrupt, or is not an upscaler.
        BackendError: The named backend, device or precision is unavailable. It is never replaced by another.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] = DEFAULT_MODEL,
        *,
        backend: BackendOption = "auto",
        device: str | int | None = None,
        precision: PrecisionOption = "auto",
        tile: int | None = None,
        streams: int | None = None,
        detail: float = 1.0,
        channel_order: ChannelOrder = "rgb",
        layout: Layout = "hwc",
        matching: Matching = "flow",
    ) -> None:
        config = UpscalerConfig(
            model, backend, device, precision, tile, streams, detail, channel_order, layout, matching
        )
        session = Session(config)
        self.config, self._fingerprint = session.config, session.fingerprint
        self._session: Session | None = session
        self._owns_session, self._is_closed = True, False

    @classmethod
    def from_config(cls, config: UpscalerConfig) -> Self:
        """Return an `Upscaler` with the options in `config`."""
        return cls(**vars(config))

    @property
    def scale(self) -> int:
        """The model's scale factor."""
        return self._get_session().scale

    @property
    def detail(self) -> float:
        """The `detail` in effect. It is 0 if `model` names the first stage's file."""
        return self._get_session().cascade.detail

    @property
    def info(self) -> Info:
        """The model, and the backend, device and precision in use."""
        session = self._get_session()
        cascade, backend, precision = session.cascade, session.last_program.backend, session.last_program.precision
        return Info(cascade.model.name, cascade.stages, session.scale, backend.name, backend.device, precision)

    @property
    def fingerprint(self) -> str:
        """A cache key that changes with the weights, and with each constructor option that affects results."""
        return self._fingerprint

    def run(
        self,
        img: Any,
        *,
        size: SizeOption | None = None,
        scale: float | None = None,
        references: Any = None,
        out: Any = None,
        cuda_stream: Any = None,
    ) -> Any:
        """Upscale one image, or a batch of them.

        Args:
            img: A NumPy, torch or CUDA array, a PIL image or an `av.VideoFrame`. An array is H×W, or H×W×C with 1 to 4
                channels and an optional leading batch axis, of uint8, uint16, or float in [0, 1].
            size: The result's `(height, width)`. A side that is `None` keeps the aspect ratio.
            scale: The result's size relative to the input, instead of `size`. By default that of the model.
            references: For DHN: other images of the scene as arrays, PIL images or paths; or a `ReferenceLibrary`.
            out: An array to write the result to.
            cuda_stream: The stream whose queued work must finish before CUDA arrays are accessed.

        Returns:
            The result, with the type, dtype and channels of `img`. With `out`, that array.

        Raises:
            InputError: `img` or `out` has an unsupported type, shape or values.
            OptionError: An option is invalid, or the upscaler is closed.
            OutOfMemoryError: The result, or even the smallest tile, does not fit in memory.
        """
        session = self._get_open_session()
        source = session.adapt_input(img)
        output_size = resolve_output_size(source.size, session.scale, size, scale)
        provider = self._resolve_references(references)
        return session.create_task(source, output_size, provider, out=out, cuda_stream=cuda_stream)()

    async def run_async(
        self,
        img: Any,
        *,
        size: SizeOption | None = None,
        scale: float | None = None,
        references: Any = None,
        out: Any = None,
        cuda_stream: Any = None,
    ) -> Any:
        """Like `run`, but in a thread. Cancellation skips the remaining tiles, and waits for those in progress."""
        from sdk.utils.asynchronous import run_in_thread

        if cuda_stream is None and is_cuda_array(img):  # The current CUDA stream is thread-local.
            (cuda_stream,) = collect_stream_handles([ArrayAdapter.from_array(img)], None)
        options = {"size": size, "scale": scale, "references": references, "out": out, "cuda_stream": cuda_stream}
        return await run_in_thread(partial(self.run, img, **options))

    def stream(
        self,
        frames: Iterable[Any],
        *,
        size: SizeOption | None = None,
        scale: float | None = None,
        references: Any = None,
        reuse: bool = False,
    ) -> Generator[Any, None, None]:
        """Apply `run` to each of `frames`, with several in flight and bounded memory.

        Args:
            frames: An iterable of images, which may write each into the same buffer. One of unknown length, such as a
                generator, is read in a helper thread, so that a result does not wait for the next frame. A source of
                CUDA arrays is always read in the caller's thread.
            size: As for `run`.
            scale: As for `run`.
            references: As for `run`.
            reuse: Copy the result of each tile on the host that is identical to that of the previous frame.

        Returns:
            A generator of the results, in order. It yields every result before a failure, then raises as `run` does.
        """
        self._validate_frames(frames, Iterable)
        return self._generate_results(frames, self._create_frame_handler(size, scale, references, reuse))

    def stream_async(
        self,
        frames: AsyncIterable[Any] | Iterable[Any],
        *,
        size: SizeOption | None = None,
        scale: float | None = None,
        references: Any = None,
        reuse: bool = False,
    ) -> AsyncGenerator[Any, None]:
        """Like `stream`, for `async for`. Cancelling it, or closing the generator, cancels the frames in flight."""
        from sdk.utils.asynchronous import complete_ordered_async

        self._validate_frames(frames, AsyncIterable | Iterable)
        create_task = self._create_frame_handler(size, scale, references, reuse).create_task
        return complete_ordered_async(frames, create_task, self._get_session().engines.context_count + 1)

    def explain(self, img: Any, *, references: Any = None) -> Explanation:
        """Like `run`, but also return an image of each stage and a report on each reference."""
        session = self._get_open_session()
        source, provider = session.adapt_input(img), self._resolve_references(references)
        stages = session.cascade.stages if provider else session.cascade.upscaling_stages
        output_size = resolve_output_size(source.size, session.scale)
        targets = {name: source.allocate_output(output_size) for name in (RESULT, *stages)}
        session.synchronize_streams([source])
        reports = session.upscale(source, targets, provider)
        images = {name: target.unwrap() for name, target in targets.items()}
        return Explanation(images.pop(RESULT), images, tuple(reports))

    def warmup(self, height: int, width: int, *, size: SizeOption | None = None, scale: float | None = None) -> None:
        """Compile and allocate for 8-bit color frames of `height` and `width`, so that the first is not slower.

        `size` and `scale` are those that will be passed to `run` or `stream`.
        """
        session = self._get_open_session()
        input_size = validate_integer("height", height, 1, MAX_PIXELS), validate_integer("width", width, 1, MAX_PIXELS)
        validate_image_size(*input_size)
        shape = (3, *input_size) if self.config.is_planar else (*input_size, 3)
        frame = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
        output_size = resolve_output_size(input_size, session.scale, size, scale)
        tile_count = session.count_tiles(session.adapt_input(frame), output_size)
        session.executor.record_input_size(input_size, will_repeat=True)
        round_count = 1 if self.info.device == "cpu" else 3  # CUDA graphs are captured when a shape repeats.
        frames = [frame] * round_count * -(-session.engines.context_count // tile_count)
        for _ in self._generate_results(frames, self._create_frame_handler(size, scale, is_warmup=True)):
            pass

    def close(self) -> None:
        """Free the engines and their memory. Any later call that upscales raises `OptionError`."""
        self._is_closed = True
        if self._session and self._session.process_id == os.getpid():
            if self._owns_session:
                self._session.executor.close()
            else:
                self._session.engines.release_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_session": None, "_owns_session": False}

    def __repr__(self) -> str:
        info = self.info
        return f"<Upscaler {info.model} ×{info.scale} on {info.backend}, {info.device}, {info.precision}>"

    def _get_session(self) -> Session:
        session = self._session
        if session is None or session.process_id != os.getpid():
            _inherited_sessions.extend([session] if session else [])
            session = self._session = _load_shared_session(self.config, self._fingerprint, os.getpid())
            self._owns_session = False
        return session

    def _get_open_session(self) -> Session:
        if self._is_closed:
            raise OptionError("This Upscaler is closed. Create a new one.")
        return self._get_session()

    def _validate_frames(self, frames: object, expected_type: Any) -> None:
        if not isinstance(frames, expected_type) or isinstance(frames, str | bytes):
            raise InputTypeError(f"frames must be an iterable of images, not {type(frames).__name__}. Try run.")
        if is_single_image(frames, planar=self.config.is_planar):
            raise InputTypeError("frames is one image, not an iterable of images. Pass it to run, or in a list.")

    def _resolve_references(self, references: Any) -> "ReferenceProvider | None":
        if references is None:
            return None
        if not self._get_session().cascade.model.manifest.architecture.accepts_references:
            raise create_no_references_error(self.info)
        from sdk.reference.sources import ReferenceProvider

        if not isinstance(references, ReferenceProvider):
            references = ReferenceProvider(references, bgr=self.config.is_bgr, planar=self.config.is_planar)
        return references if references and self.detail else None

    def _create_frame_handler(
        self,
        size: SizeOption | None,
        scale: float | None,
        references: Any = None,
        reuse: bool = False,
        *,
        is_warmup: bool = False,
    ) -> _FrameHandler:
        validate_size_options(size, scale)
        session, provider = self._get_open_session(), self._resolve_references(references)
        # With references or blending, a tile's result depends on more than its own input.
        tile_cache = TileCache() if reuse and not (provider or session.cascade.model.manifest.blend) else None

        def create_task(frame: Any) -> Callable[[], Any]:
            source = self._get_open_session().adapt_input(frame)
            output_size = resolve_output_size(source.size, session.scale, size, scale)
            return session.create_task(source.copy(), output_size, provider, tile_cache=tile_cache, is_warmup=is_warmup)

        return _FrameHandler(create_task, bool(session.executor.async_backend and not (provider or tile_cache)))

    def _generate_results(self, frames: Iterable[Any], handler: _FrameHandler) -> Generator[Any, None, None]:
        create_task, runs_on_submit = handler
        depth = self._get_session().engines.context_count + (not runs_on_submit)
        complete_frames: Callable[..., Generator[Any, None, None]] = complete_ordered
        if not length_hint(frames):
            iterator = iter(frames)
            head = list(islice(iterator, 1))
            # The current CUDA stream is thread-local, so a source of CUDA arrays must stay in this thread.
            is_cuda = any(map(is_cuda_array, head))
            complete_frames = partial(complete_ordered, is_live=True) if is_cuda else complete_when_ready
            frames = chain(iter(head), iterator)
            del head
        if runs_on_submit:
            yield from complete_frames(frames, create_task, depth)
            return
        with ThreadPoolExecutor(depth, "sr-frame") as threads:
            yield from complete_frames(frames, lambda frame: threads.submit(create_task(frame)).result, depth)


@lru_cache(maxsize=2)
def _load_shared_session(config: UpscalerConfig, fingerprint: str, process_id: int) -> Session:
    """Copies share a session, as a process pool unpickles a new copy for each task."""
    session = Session(config)
    if session.fingerprint != fingerprint:
        raise ModelError(f"{config.model} has changed since this Upscaler was created. Create a new one.")
    return session
