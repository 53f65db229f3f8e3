"""Case generation: what is run for a golden and a tier. Nothing here touches a device."""
