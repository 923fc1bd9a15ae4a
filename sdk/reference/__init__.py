"""DHN: retrieval and alignment of other images of the same scene, and transfer of their detail."""
