"""Many products in one launch, whose sizes are on the device."""
