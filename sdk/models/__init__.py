"""Model data: architectures, manifests and the pretrained catalog."""
