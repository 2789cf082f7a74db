"""The ops, one folder to a family."""

from warpsmith.runtime import registry

registry.providers["copy"] = f"{__name__}._layout.mapping:load_copies"
registry.providers["spec file"] = f"{__name__}._spec.file_spec:read"
registry.providers["task"] = f"{__name__}._spec.gpu_mode:read"
