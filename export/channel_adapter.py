"""Adapts an RGB network to luma and the reverse, so that either can be the first stage of any model."""

from dataclasses import replace

import onnx

from engines.graph.builder import GraphBuilder
from engines.graph.merge import merge_graphs, rename_values
from export.stage import ExportStage
from sdk.models.architectures import StageName
from sdk.pixel_formats import luma
from sdk.pixel_formats.base import make_image_spec


def adapt_first_stage(source: ExportStage, stage: StageName, channel_count: int | None) -> ExportStage:
    """Return the upscaler `source` with its output named `stage`, and with `channel_count` channels if given."""
    model = onnx.load_model_from_string(source.graphs["fp32"])
    network_channel_count = model.graph.input[0].type.tensor_type.shape.dim[1].dim_value
    output_name = model.graph.output[0].name
    if channel_count is None or channel_count == network_channel_count:
        if output_name == stage:
            return source
        return replace(source, graphs={"fp32": rename_values(model, {output_name: stage}).SerializeToString()})

    before, after = GraphBuilder("before"), GraphBuilder("after")
    image = before.add_input(make_image_spec("image", 1, channel_count))
    network_output = after.add_input(make_image_spec("network_output", source.scale, network_channel_count))
    if network_channel_count == 3:
        network_input, result = luma.to_gray_rgb(before, image), luma.to_luma(after, network_output)
    else:
        network_input = luma.to_luma(before, image)
        result = luma.merge_chroma(after, network_output, after.add_input(make_image_spec("image")), source.scale)
    before.add_output(network_input, make_image_spec("network_input", 1, network_channel_count))
    after.add_output(result, make_image_spec(stage, source.scale, channel_count))
    network = rename_values(model, {"image": "network_input", output_name: "network_output"})
    adapted = merge_graphs(before.build(), network, after.build())
    adapted.graph.name = stage
    return ExportStage(source.scale, {"fp32": adapted.SerializeToString()}, None, source.sizes)
