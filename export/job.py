"""One call of `sr-export`: gather the stages, convert them to each precision, verify, and only then write."""

import logging
import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Literal

import onnx

from engines.interfaces import Precision
from export.channel_adapter import adapt_first_stage
from export.merged import MergedOptions, build_merged_graph, build_merged_step
from export.plans import PlanBuilder, reuse_valid_plans, validate_plan_precision
from export.sources import create_model_source, resolve_source
from export.stage import ExportStage
from export.stage_selection import StageLoaders, select_stages
from export.triton import write_triton_repository
from export.writer import get_merged_path, read_merged_graph, write_model
from sdk.conversion.analysis import build_manifest
from sdk.conversion.precisions import add_precision_variants
from sdk.conversion.samples import load_samples
from sdk.errors import OptionError
from sdk.inference.programs import Cascade
from sdk.models.architectures import STAGES, StageName
from sdk.models.catalog import DEFAULT_MODEL
from sdk.models.manifest import PRECISIONS, GraphPrecision, SizeConstraints
from sdk.models.model import Model, read_model

log = logging.getLogger(__name__)

ExportFormat = Literal["onnx", "plan", "triton"]


def export_model(
    weights: str = DEFAULT_MODEL,
    output_directory: Path = Path(),
    *,
    stage: StageName | None = None,
    precisions: Collection[Precision] = (),
    use: Mapping[StageName, str] | None = None,
    data: Path | None = None,
    name: str | None = None,
    export_format: ExportFormat = "onnx",
    merged: MergedOptions | None = None,
) -> Model:
    """Write a verified model into `output_directory`, and return it.

    Args:
        weights: A training run, a pretrained or exported model, or a weights or ONNX file.
        stage: The only stage to replace in the model that is already there. By default, all are written.
        precisions: Those to write besides FP32. By default, each one that passes verification.
        use: Other weights for some stages.
        data: A directory of images to calibrate and verify on.
        name: The model's name. By default, that of `weights`.
        export_format: `plan` adds TensorRT plans. `triton` writes a model repository, and no other file.
        merged: Also write the model as one graph, and with `plan` as one plan.
    """
    if export_format != "onnx" and precisions and not {"fp16", "fp32"} & set(precisions):
        raise OptionError(
            f"--format {export_format} needs fp16 or fp32, not {', '.join(precisions)}. "
            "Add --precision fp16, or pass --format onnx."
        )
    source = resolve_source(weights, stage or "deterministic")
    path = output_directory / f"{name or source.name}.json"
    existing_model = read_model(path) if stage and path.exists() else None
    overrides = {stage_name: resolve_source(other, stage_name) for stage_name, other in (use or {}).items()}
    existing_stages = create_model_source(existing_model).stages if existing_model else {}
    loaders, updated_stages = select_stages(source, overrides, existing_stages, stage)
    if existing_model and set(existing_model.graphs) - set(loaders):
        raise OptionError(f"{path} is a model with no {stage} stage. Choose another -o or --name.")

    if export_format == "triton":
        model = _convert_model(path, loaders, precisions, ("fp32", "fp16"), data, updated_stages)
        is_fp16 = all("fp16" in metadata.verified for metadata in model.manifest.stages.values())
        graph = build_merged_graph(model, merged or MergedOptions(), "fp16" if is_fp16 else "fp32")
        log.info("Wrote %s", write_triton_repository(output_directory, model.name, graph))
        return model

    plan_precision: GraphPrecision = "fp32" if "fp32" in precisions and "fp16" not in precisions else "fp16"
    plan_builder = PlanBuilder(plan_precision) if export_format == "plan" else None
    model = _convert_model(path, loaders, precisions, PRECISIONS, data, updated_stages)
    model = reuse_valid_plans(model, existing_model) if existing_model else model
    return _write_deployment(model, [name for name in loaders if name in updated_stages], plan_builder, merged)


def _convert_model(
    path: Path,
    loaders: StageLoaders,
    required: Collection[Precision],
    default_precisions: Collection[Precision],
    data: Path | None,
    updated_stages: Collection[StageName],
) -> Model:
    stages = {name: load_stage() for name, load_stage in loaders.items()}
    first = next(iter(stages))
    channel_count = STAGES[first].input_channels
    keeps_channels = len(stages) == 1 and channel_count == 3  # A single stage may be grayscale or RGB.
    stages[first] = adapt_first_stage(stages[first], first, None if keeps_channels else channel_count)

    scale, constraints = _merge_size_constraints(stages)
    fp32_graphs = {name: onnx.load_model_from_string(stage.graphs["fp32"]) for name, stage in stages.items()}
    samples, requested = load_samples(data, constraints, fp32_graphs), required or default_precisions
    graphs = {name: stage.graphs for name, stage in stages.items()}
    graphs = dict(add_precision_variants(graphs, requested, samples, updated_stages if data else ()))
    references = {name: stage.reference_function for name, stage in stages.items() if stage.reference_function}
    manifest = build_manifest(
        graphs, scale, constraints, samples, precisions=requested, required=required, references=references
    )
    for name, metadata in manifest.stages.items():
        results = (
            f"{p} {metadata.verified[p].psnr} dB" if p in metadata.verified else f"{p} omitted" for p in requested
        )
        log.info("%s: %s; halo %d", name, ", ".join(results), metadata.halo)
    if manifest.blend:
        log.info("No halo makes this model's tiles exact, so they will be blended.")
    return Model(path, manifest, {name: {p: graphs[name][p] for p in manifest.stages[name].graphs} for name in graphs})


def _write_deployment(
    model: Model, updated_stages: Collection[StageName], plan_builder: PlanBuilder | None, merged: MergedOptions | None
) -> Model:
    # A merged graph from an earlier export must not keep the old weights.
    if not merged and (existing_graph := read_merged_graph(model.path)):
        merged = MergedOptions.from_graph(existing_graph)
    merged_graph = build_merged_graph(model, merged) if merged else None
    plans = merged_plan = None
    if plan_builder:
        model, plans = plan_builder.build_stage_plans(model, updated_stages)
        if merged:
            validate_plan_precision(model, Cascade(model, 1.0).upscaling_stages, plan_builder.precision)
            merged_plan = plan_builder.build_plan(build_merged_step(model, merged, plan_builder.precision))
    write_model(model, plans, merged_graph, merged_plan)

    manifest, last = model.manifest, model.manifest.architecture.stages[-1]
    log.info("Wrote %s", manifest.get_file_path(model.path, last, "plan" if manifest.stages[last].plan else "fp32"))
    if merged:
        log.info("Wrote %s", get_merged_path(model.path, ".plan" if merged_plan else ".onnx"))
    return model


def _merge_size_constraints(stages: Mapping[StageName, ExportStage]) -> tuple[int, SizeConstraints]:
    scales = {stage.scale for stage in stages.values()}
    if len(scales) > 1:
        description = ", ".join(f"{name} ×{stage.scale}" for name, stage in stages.items())
        raise OptionError(f"The stages differ in scale: {description}. Use stages of one scale, or another -o.")
    constraints = [stage.sizes for stage in stages.values()]
    fixed_sizes = {constraint.fixed for constraint in constraints if constraint.fixed}
    if len(fixed_sizes) > 1:
        raise OptionError(f"The stages have different fixed sizes: {fixed_sizes}. Export them with a dynamic size.")
    return scales.pop(), SizeConstraints(
        multiple=math.lcm(*(constraint.multiple for constraint in constraints)),
        smallest=max(constraint.smallest for constraint in constraints),
        fixed=next(iter(fixed_sizes), None),
    )
