"""Upscale with detail from other photos of the scene: `python examples/reference_photos.py IN.png PHOTOS OUT.png`."""

import sys

from PIL import Image

from sdk import ReferenceLibrary, Upscaler

input_path, reference_directory, output_path = sys.argv[1:]
library = ReferenceLibrary.build(reference_directory, "photos.index")  # A later run reads only modified files.
explanation = Upscaler("dhn_x4").explain(Image.open(input_path), references=library)
explanation.result.save(output_path)
for reference in explanation.references:
    print(reference.path, reference.dropped or f"gave {reference.share.mean():.0%} of the detail")
