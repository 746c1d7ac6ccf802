"""Image primitives that every stage uses: rasters, warps, tiling and per-channel threads."""
