"""The ops, one folder to a family."""

from warpsmith.runtime import registry

registry.providers["spec file"] = f"{__name__}._spec.file_spec:read"
